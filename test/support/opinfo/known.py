"""Differences from eager that are no fault of ours, though `aot_eager` does not show them."""

import re
from typing import NamedTuple


class Known(NamedTuple):
    ops: str  # names, apart
    difference: str  # a pattern for the start of `<part> <kind>`
    reason: str
    case: str = ""  # a pattern to find in the case's description


KNOWN = []


def reason_for(case, difference):
    for known in KNOWN:
        fits = re.match(known.difference, str(difference)) and re.search(known.case, str(case))
        if fits and case.op in known.ops.split():
            return known.reason
    return None
