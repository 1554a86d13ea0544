"""Arrays of other libraries are as safe as tensors."""

import numpy as np
import pytest
import torch

from rope_jit import apply
from support.oracle import angle_table, assert_within_bound, rotate

ANGLES = angle_table(8, 32)


class Opaque:
    """An array that shows nothing but its DLPack export."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def ones():
    return np.ones((1, 8, 4, 64), "f")


@pytest.mark.parametrize("wrap", [lambda array: array, Opaque], ids=["numpy", "opaque"])
def test_a_negative_stride_is_refused_by_name(wrap):
    x, backwards = torch.ones(1, 8, 4, 64), wrap(ones()[:, ::-1])
    with pytest.raises(ValueError, match=r"tensors\[0\] has the negative stride -256"):
        apply(backwards, angles=ANGLES)
    with pytest.raises(ValueError, match="out has the negative stride"):
        apply(x, x, angles=ANGLES, out=(None, backwards))
    with pytest.raises(ValueError, match="angles has the negative stride"):
        apply(x, angles=wrap(ANGLES.numpy()[::-1]))
    assert torch.equal(apply(wrap(ones()[::-1]), angles=ANGLES), apply(x, angles=ANGLES))


@pytest.mark.parametrize("kind", ["flag", "map", "opaque"])
def test_a_read_only_array_is_refused_before_any_write(kind, tmp_path):
    array, first = ones(), torch.ones(1, 8, 4, 64)
    array.flags.writeable = False
    if kind == "map":
        np.save(tmp_path / "x.npy", array)
        array = np.load(tmp_path / "x.npy", mmap_mode="r")
    given = Opaque(array) if kind == "opaque" else array
    with pytest.raises(ValueError, match=r"tensors\[1\] .*read-?only"):
        apply(first, given, angles=ANGLES, inplace=True)
    with pytest.raises(ValueError, match=r"out .*read-?only"):
        apply(first, angles=ANGLES, out=given)
    assert (array == 1).all()
    assert (first == 1).all()


@pytest.mark.skipif(torch.__version__ < "2.9", reason="needs DLPack 1.0 from PyTorch")
def test_a_read_only_array_may_be_read():
    array = np.broadcast_to(ones()[:, :1], (1, 8, 4, 64))
    expected = rotate(torch.ones(array.shape).double(), ANGLES)
    assert_within_bound(apply(array, angles=ANGLES), expected, 2.0**-19)


def test_a_backward_uses_an_array_as_it_was_at_the_forward():
    x, angles = torch.randn(1, 8, 4, 64, requires_grad=True), ANGLES.numpy().copy()
    y = apply(x, angles=angles)
    angles[:] = 0
    y.backward(y.detach())
    torch.testing.assert_close(x.grad, x.detach())


def test_arrays_and_their_refusals_pass_through_a_compiled_function():
    torch.compiler.reset()
    compiled = torch.compile(lambda x, **o: apply(x, angles=ANGLES, **o), backend="aot_eager")
    array, x = ones(), torch.ones(1, 8, 4, 64)
    assert torch.equal(compiled(array), apply(x, angles=ANGLES))
    assert torch.equal(compiled(x, conjugate=np.True_), apply(x, angles=ANGLES, conjugate=True))
    compiled(array, inplace=True)
    assert torch.equal(torch.from_numpy(array), apply(x, angles=ANGLES))
