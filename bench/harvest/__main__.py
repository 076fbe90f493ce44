"""Harvests the distinct regions of models, forward and backward. Needs transformers and timm."""

import argparse
from pathlib import Path

from bench.harvest import store
from bench.harvest.gathering import Harvest
from bench.harvest.zoo import MODELS


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.harvest", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; all by default")
    parser.add_argument("--out", type=Path, default=store.STORE, metavar="FILE")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"there is no model {', '.join(sorted(unknown))}")
    harvest = Harvest()
    for model in arguments.models or MODELS:
        harvest.add(model, MODELS[model])
        print(f"{model}: {sum(model in x.models for x in harvest.regions)} regions", flush=True)
    store.save(harvest.regions, arguments.out)
    print(f"{len(harvest.regions)} distinct regions in {arguments.out}")


if __name__ == "__main__":
    main()
