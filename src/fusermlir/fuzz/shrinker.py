"""Makes a failing case smaller for as long as it fails in the same way.

Candidates need not be valid fusions: one that is not fails in another way, and is passed over.
"""

from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields, replace

from fusermlir.frontend.data_types import DATA_TYPES
from fusermlir.fuzz.case import VALUE_NAME, Case, Value
from fusermlir.fuzz.inputs import Input


def shrink(case: Case, fails: Callable[[Case], bool]) -> Case:
    tried = {case}
    progress = True
    while progress:
        progress = False
        for candidates in (_fewer_calls, _fewer_outputs, _smaller, _fewer_ops, _plainer):
            pending = candidates(case)
            while (candidate := next(pending, None)) is not None:
                if candidate not in tried:
                    tried.add(candidate)
                    if fails(candidate):
                        case, pending, progress = candidate, candidates(candidate), True
    return case


def _each(case: Case, change: Callable[[Value], Value]) -> Case:
    return replace(case, values=tuple(map(change, case.values)))


def _swapped(case: Case, new: Value) -> Case:
    return _each(case, lambda value: new if value.name == new.name else value).pruned()


def _fewer_calls(case: Case) -> Iterator[Case]:
    def without(call: int) -> Case:
        def drop(value: Value) -> Value:
            shape = tuple(n[:call] + n[call + 1 :] for n in value.shape)
            arguments = value.arguments[:call] + value.arguments[call + 1 :]
            return replace(value, shape=shape, arguments=arguments)

        return replace(_each(case, drop), calls=case.calls - 1)

    return map(without, reversed(range(case.calls)) if case.calls > 1 else ())


def _fewer_outputs(case: Case) -> Iterator[Case]:
    def returning(*outputs: str) -> Case:
        return replace(case, outputs=outputs).pruned()

    yield case.pruned()
    for value in case.values[:-1]:
        if value.code:
            yield returning(value.name)
    for at, output in enumerate(case.outputs):
        before, after = case.outputs[:at], case.outputs[at + 1 :]
        if before or after:
            yield returning(*before, *after)
        yield returning(*before, output.partition(",")[0], *after)


def _fewer_ops(case: Case) -> Iterator[Case]:
    def bypassing(old: str, new: str) -> Case:
        def renamed(code: str) -> str:
            return VALUE_NAME.sub(lambda name: new if name[0] == old else name[0], code)

        rewired = _each(case, lambda value: replace(value, code=renamed(value.code)))
        return replace(rewired, outputs=tuple(map(renamed, case.outputs))).pruned()

    for value in reversed(case.values):
        if value.code:
            earlier = case.values[: case.values.index(value)]
            # Ops that undo each other can only go together.
            alike = [v.name for v in earlier if (v.shape, v.dtype) == (value.shape, value.dtype)]
            for operand in dict.fromkeys([*VALUE_NAME.findall(value.code), *alike[:2]]):
                yield bypassing(value.name, operand)
            shapes = (tuple(n[call] for n in value.shape) for call in range(case.calls))
            given = tuple(Input(DATA_TYPES[value.dtype], shape) for shape in shapes)
            static = (False,) * value.rank
            yield _swapped(case, replace(value, code="", arguments=given, static=static))


def _smaller(case: Case) -> Iterator[Case]:
    """Extents that are equal stay equal."""

    def resized(old: int, new: int) -> Case:
        def numbers(sizes: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(new if n == old else n for n in sizes)

        def change(value: Value) -> Value:
            arguments = tuple(
                replace(x, shape=numbers(x.shape), below=new if x.below == old else x.below)
                if isinstance(x, Input)
                else x
                for x in value.arguments
            )
            return replace(value, shape=tuple(map(numbers, value.shape)), arguments=arguments)

        return _each(case, change)

    extents = {n for value in case.values if value.arguments for axis in value.shape for n in axis}
    for old in sorted(extents, reverse=True):
        for new in dict.fromkeys((2, 3, 8, old // 16 * 8, old // 2 | 1)):
            if 1 < new < old:
                yield resized(old, new)


def _plainer(case: Case) -> Iterator[Case]:
    yield replace(case, torch=False)
    yield replace(case, sms=None)
    for value in case.values:
        tensors = [given for given in value.arguments if isinstance(given, Input)]
        if not tensors:
            continue
        yield _swapped(case, replace(value, static=tuple(len(set(n)) == 1 for n in value.shape)))
        for field in fields(Input):
            if field.default is not MISSING and field.name not in ("seed", "below", "distinct"):
                plain = tuple(replace(given, **{field.name: field.default}) for given in tensors)
                yield _swapped(case, replace(value, arguments=plain))
