import pytest
from tvm import te

import stridec
from stridec import ops

torch = pytest.importorskip("torch")
F = torch.nn.functional


@pytest.fixture(scope="module")
def layer():
    x, w = te.placeholder((2, 3, 5, 5), "float64", "x"), te.placeholder((4, 3, 3, 3), "float64", "w")
    return stridec.TorchOperator([x, w], ops.tanh(ops.conv(x, w, stride=2, padding=1)))


def make_inputs(*needs_gradient):
    torch.manual_seed(0)
    shapes = zip([(2, 3, 5, 5), (4, 3, 3, 3)], needs_gradient, strict=True)
    return [(torch.randn(shape, dtype=torch.float64) / 3).requires_grad_(needs) for shape, needs in shapes]


def run_reference(x, w):
    return F.conv2d(x, w, stride=2, padding=1).tanh()


def test_gradients_match_autograd_to_second_order(layer):
    def compute_derivatives(function):
        x, w = make_inputs(True, True)
        y = function(x * 2, w)
        dx, dw = torch.autograd.grad(y.square().sum(), [x, w], create_graph=True)
        return y, dx, dw, *torch.autograd.grad(dx.square().sum() + dw.sum(), [x, w])

    torch.testing.assert_close(compute_derivatives(layer), compute_derivatives(run_reference))


def test_kernels_receive_torch_memory_without_copies(layer, monkeypatch):
    x, w = make_inputs(False, True)
    addresses, run = [], type(layer.module.device).run

    def spy(device, arrays):
        addresses.append([array.ctypes.data for array in arrays])
        run(device, arrays)

    monkeypatch.setattr(type(layer.module.device), "run", spy)
    y = layer(x, w)
    output_grad = torch.ones_like(y)
    (dw,) = torch.autograd.grad(y, [w], output_grad)
    assert addresses == [[t.data_ptr() for t in call] for call in ((x, w, y), (x, y, output_grad, dw))]


def test_several_outputs_and_strided_inputs():
    x = te.placeholder((3, 2), name="x")
    positive = te.compute(x.shape, lambda *i: x(*i) > 0)
    operator = stridec.TorchOperator([x], [ops.relu(x), positive, ops.transpose(x, (1, 0))])
    leaf = torch.tensor([[1.0, -2, 3], [-4, 5, 6]], requires_grad=True)
    rectified, mask, transposed = operator(leaf.T)
    (rectified.sum() + 10 * transposed.sum()).backward()
    torch.testing.assert_close(leaf.grad, 10.0 + mask.T)


def test_invalid_arguments_are_rejected(layer):
    x, w = make_inputs(False, False)
    with pytest.raises(stridec.Error, match=r"'x' must be float64 \(2, 3, 5, 5\), not float32"):
        layer(x.float(), w)
    with pytest.raises(stridec.Error, match="on the CPU, got meta"):
        layer(x.to("meta"), w)
