"""How a kernel reports a bad index without a sync: it sets a flag in pinned host memory.

Every call begins by comparing those pages with zeros. A process that has loaded no kernel with a
flag has no page, and pays nothing.
"""

from __future__ import annotations

import ctypes

from fusermlir.backend_nvptx.driver import Device
from fusermlir.errors import FusionError
from fusermlir.forking import Lock

_FLAG_BYTES = 4
_FLAGS_A_PAGE = 256
_CLEAR = bytes(_FLAGS_A_PAGE * _FLAG_BYTES)

pages: list[memoryview] = []
_addresses: dict[tuple[str, ...], int] = {}  # kernels with the same complaints share a flag
_lock = Lock()


def flag_for(complaints: tuple[str, ...], device: Device) -> int:
    """The address to which a kernel stores 1 + the number of its complaint."""
    with _lock:
        if complaints not in _addresses:
            if len(_addresses) == len(pages) * _FLAGS_A_PAGE:
                address = device.allocate_mapped(len(_CLEAR))
                ctypes.memset(address, 0, len(_CLEAR))
                pages.append(memoryview((ctypes.c_char * len(_CLEAR)).from_address(address)))
            else:
                address = next(reversed(_addresses.values())) + _FLAG_BYTES
            _addresses[complaints] = address
        return _addresses[complaints]


def check(earlier: bool = True) -> None:
    """Raises, once, for each kernel that has reported."""
    for page in pages:
        if not _CLEAR.startswith(page):
            _raise_first(earlier)


def _raise_first(earlier: bool) -> None:
    with _lock:
        for complaints, address in _addresses.items():
            flag = ctypes.c_int32.from_address(address)
            if number := flag.value:
                flag.value = 0
                when = ", in an earlier call whose results are not valid" if earlier else ""
                raise FusionError(complaints[number - 1] + when)
