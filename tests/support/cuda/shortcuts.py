"""Spares Triton's interpreter the work that it repeats. No shortcut changes a value.

Most of its time goes to deriving the same types again. Here Triton's own code derives each once,
and refuses what it would refuse, and the answer is remembered.
"""

from copy import copy
from dataclasses import replace
from types import SimpleNamespace

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

_OPERANDS = (tl.tensor, int, float, bool)


def take_shortcuts():
    _patch_the_language_once()
    _skip_the_idle_overflow_check()
    _remember_block_types()
    _remember_tensor_shapes()
    _remember_numpy_types()
    _compare_types_by_name()
    _remember_operands()
    _remember_broadcasts()


def _patch_the_language_once():
    """It is patched for each launch and each call of a helper. This process compiles nothing."""
    patch, modules, kept = interpreter._patch_lang, set(), SimpleNamespace(restore=lambda: None)

    def patch_once(function):
        if function.__module__ not in modules:
            patch(function)
            modules.add(function.__module__)
        return kept

    interpreter._patch_lang = patch_once


def _skip_the_idle_overflow_check():
    """It redoes each integer operation in 64 bits, for an assertion that only `debug` turns on."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _remember_block_types():
    build, known = tl.block_type.__init__, {}

    def __init__(self, element_ty, shape):
        sizes = [size.value if type(size) is tl.constexpr else size for size in shape]
        # The types are in the key because a size of 2.0 is refused, and equals 2.
        key = (element_ty.name, type(shape), *sizes, *map(type, sizes))
        if (fields := known.get(key)) is None:
            build(self, element_ty, shape)
            known[key] = dict(vars(self))
        else:
            vars(self).update(fields, element_ty=element_ty)

    tl.block_type.__init__ = __init__


def _remember_tensor_shapes():
    build, known = tl.tensor.__init__, {}

    def __init__(self, handle, type):
        if (fields := known.get(type.name)) is None:
            build(self, handle, type)
            known[type.name] = vars(self) | {"handle": None}
        else:
            vars(self).update(fields, handle=handle, type=type, dtype=type.scalar)

    tl.tensor.__init__ = __init__


def _remember_numpy_types():
    find, known = interpreter._get_np_dtype, {}

    def numpy_type(dtype):
        if dtype.name not in known:
            known[dtype.name] = find(dtype)
        return known[dtype.name]

    interpreter._get_np_dtype = numpy_type


def _compare_types_by_name():
    compare, plain = tl.dtype.__eq__, tl.dtype

    def __eq__(self, other):
        return self.name == other.name if type(other) is plain else compare(self, other)

    tl.dtype.__eq__ = __eq__


def _remember_operands():
    """Skip the checks and casts of a binary operation where they have changed no tensor before.

    A Python number always becomes the same tensor beside the same type, so that tensor is kept.
    """
    prepare, known = TritonSemantic.binary_op_type_checking_impl, {}

    def describe(operand):
        return operand.type.name if type(operand) is tl.tensor else (repr(operand),)

    def run(self, left, right, *args, **options):
        if type(left) not in _OPERANDS or type(right) not in _OPERANDS:
            return prepare(self, left, right, *args, **options)
        key = (describe(left), describe(right), *args, *options.items())
        if (constants := known.get(key)) is not None:
            a, b = constants
            return self.broadcast_impl_value(left if a is None else a, right if b is None else b)
        # The first time, the operands are taken as they are just before they are broadcast.
        unbroadcast = copy(self)
        unbroadcast.broadcast_impl_value = lambda *pair: pair
        pair = prepare(unbroadcast, left, right, *args, **options)
        changes = list(zip((left, right), pair, strict=True))
        if all(new is old or type(old) is not tl.tensor for old, new in changes):
            known[key] = [None if new is old else new for old, new in changes]
        return self.broadcast_impl_value(*pair)

    TritonSemantic.binary_op_type_checking_impl = run


def _remember_broadcasts():
    broadcast, known = TritonSemantic.broadcast_impl_value, {}

    def spread(operand, to):
        if to is None:
            return operand
        handle, builder = operand.handle, interpreter.interpreter_builder
        if operand.type.is_block():
            return tl.tensor(builder.create_broadcast(handle, to.shape.values), to)
        return tl.tensor(builder.create_splat(SimpleNamespace(shape=to.shape.values), handle), to)

    def run(self, left, right):
        key = (left.type.name, right.type.name)
        if (types := known.get(key)) is not None:
            return spread(left, types[0]), spread(right, types[1])
        pair = broadcast(self, left, right)
        changes = zip((left, right), pair, strict=True)
        known[key] = [None if new is old else new.type for old, new in changes]
        return pair

    TritonSemantic.broadcast_impl_value = run
