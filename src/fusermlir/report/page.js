// Pointing at an op, a line of CUDA or a line of source lights up all that comes from that line.
let pinned = null;

function light(line) {
  for (const element of document.querySelectorAll(".lit")) element.classList.remove("lit");
  if (line === null) return;
  for (const element of document.querySelectorAll(`[data-line="${line}"]`)) {
    element.classList.add("lit");
  }
}

const lineOf = (event) => event.target.closest("[data-line]")?.dataset.line ?? null;

document.addEventListener("mouseover", (event) => light(lineOf(event) ?? pinned));
document.addEventListener("click", (event) => {
  const line = lineOf(event);
  if (line === null) return;
  pinned = line === pinned ? null : line;
  light(line);
  if (event.target.closest(".code")) return;
  const scope = event.target.closest(".tied") ?? document;
  scope.querySelector(".code .lit")?.scrollIntoView({ block: "nearest" });
});
