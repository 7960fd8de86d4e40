"""How Numba kernels are compiled.

Call each kernel with one set of argument types. Workers compile at the same moment into one cache
on disk, and Numba can mix up two signatures of a function that are saved at once.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
import numpy.typing as npt
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

Array = npt.NDArray[Any]
F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compile a loop that releases the GIL. Arithmetic is not reordered, so results repeat."""
    return cast(F, numba.njit(nogil=True, cache=True, error_model="numpy")(function))


def inline(function: F) -> F:
    """Compile a helper into each kernel that calls it. It counts no references, so it cannot make arrays."""
    return cast(F, numba.njit(forceinline=True, _nrt=False, error_model="numpy")(function))


def _prefetch(_typing: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        stride = builder.extract_value(view.strides, 0)
        offset = builder.mul(context.cast(builder, arguments[1], index, types.intp), stride)
        address = builder.gep(builder.bitcast(view.data, cgutils.voidptr_t), [offset])
        flags = [cgutils.int32_t(flag) for flag in (0, 3, 1)]  # for reading, keep close, data
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] + [cgutils.int32_t] * 3)
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *flags])
        return context.get_dummy_value()

    return types.void(array, index), generate


def _load_word(_typing: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        address = builder.gep(view.data, [context.cast(builder, arguments[1], index, types.intp)])
        return builder.load(builder.bitcast(address, ir.IntType(64).as_pointer()), align=1)

    return types.uint64(array, index), generate


#: `load_word(text, i)` reads bytes `i` to `i + 8` as one number. They must all be there.
load_word: Callable[[Array, int], np.uint64] = intrinsic(_load_word)

#: `prefetch(array, i)` starts loading `array[i]` into the cache. Any `i` is harmless.
prefetch: Callable[[Array, Any], None] = intrinsic(_prefetch)
