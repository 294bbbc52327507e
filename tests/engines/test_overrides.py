"""The engines are tapped by replacing functions, which must leave no trace."""

import inspect
import types

import pytest

from hf_attn_scores.engines.overrides import replaced


class Base:
    def __call__(self, x, scale=2):
        return x * scale


class Derived(Base):
    pass


def negated(original, *args, **kwargs):
    return -original(*args, **kwargs)


@pytest.mark.parametrize("owner", [Base, Derived])
def test_a_class_s_method_gets_its_instance_and_is_put_back_after_an_error(owner):
    before = dict(vars(owner))
    with pytest.raises(ZeroDivisionError), replaced(owner, "__call__", negated):
        assert Derived()(3, scale=4) == -12
        raise ZeroDivisionError
    assert dict(vars(owner)) == before and Derived()(3) == 6


def test_a_module_s_function_keeps_its_signature_and_blocks_nest():
    module = types.ModuleType("kernels")
    module.kernel = kernel = lambda q, *, scale: q * scale
    with replaced(module, "kernel", negated):
        with replaced(module, "kernel", negated):
            assert module.kernel(3, scale=2) == 6 and inspect.signature(module.kernel) == inspect.signature(kernel)
        assert module.kernel(3, scale=2) == -6
    assert module.kernel is kernel
