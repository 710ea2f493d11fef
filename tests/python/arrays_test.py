"""Arrays of each library, type, layout and device. Every value is exact in bfloat16."""

import embedshard as es
import numpy as np
import pytest
import torch

WEIGHTS = torch.arange(32.0).reshape(8, 4)
FLOATS = [torch.float32, torch.float16, torch.bfloat16]

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=["cpu", "cuda", pytest.param("cuda", id="cuda-direct")])
def device(request):
    return request.param


@pytest.fixture
def table(fleet):
    table = fleet.table("t", rows=8, dim=4, optimizer=es.SGD(1), sharding="rows")
    table.write(range(8), weights=WEIGHTS)
    return table


class Foreign:
    """A tensor of some other library, which offers only DLPack."""

    def __init__(self, tensor):
        self.tensor = tensor
        self.shape = tensor.shape
        self.__dlpack__ = tensor.__dlpack__
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __array_namespace__(self):
        return self

    def from_dlpack(self, array):
        return Foreign(torch.from_dlpack(array))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_results_are_of_the_kind_and_device_of_the_ids(table, device, dtype):
    ids = torch.tensor([5, 0, 2, 0, 5], dtype=dtype, device=device)[::2]
    expected = WEIGHTS[[5, 2, 5]].to(device)
    torch.testing.assert_close(table.lookup(ids), expected, rtol=0, atol=0)
    torch.testing.assert_close(table.read(ids)["weights"], expected, rtol=0, atol=0)
    torch.testing.assert_close(table.lookup(Foreign(ids)).tensor, expected, rtol=0, atol=0)
    assert table.lookup(ids[:0]).shape == (0, 4)


def test_an_output_is_never_a_copy(table):
    class Copying(Foreign):
        def __init__(self, tensor):
            super().__init__(tensor)
            self.__dlpack__ = lambda copy=None, **_: tensor.__dlpack__(copy=copy is not False)

    out = torch.zeros(1, 4)
    table.fleet.lookup([es.Feature(table, [1])], [Copying(out)])
    assert out.tolist() == [[4, 5, 6, 7]]


def test_a_slice_of_a_tensor_that_only_wraps_others_is_refused(table):
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, *args, **kwargs):
            raise NotImplementedError(func)

    rows = torch.Tensor._make_wrapper_subclass(Wrapper, (1, 4), (4, 1), storage_offset=4)
    with pytest.raises(es.InvalidArgumentError, match="no memory of its own"):
        table.write([0], weights=rows)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_slice_of_a_tensor_whose_memory_was_freed_is_refused(table, device):
    rows = torch.ones(2, 4, device=device)[1:]
    rows.untyped_storage().resize_(0)
    with pytest.raises(es.InvalidArgumentError, match="no memory of its own"):
        table.write([0], weights=rows)
    with pytest.raises(es.InvalidArgumentError, match="no memory of its own"):
        table.fleet.lookup([es.Feature(table, [1])], [rows])
    assert table.lookup([0]).tolist() == [[0, 1, 2, 3]]


def test_numpy_arrays_may_be_reversed_or_read_only(table):
    ids = np.arange(4, dtype=np.int32)[::-1]
    ids.flags.writeable = False
    table.update(ids, np.arange(16, dtype=np.float16).reshape(4, 4)[::-1])
    rows = table.lookup(ids)
    assert isinstance(rows, np.ndarray)
    assert rows.tolist() == [[0] * 4] * 4


@pytest.mark.parametrize("dtype", FLOATS)
def test_features_fill_their_columns_of_one_matrix(table, device, dtype):
    ids = torch.tensor([1, 2, 3], device=device)
    weights = torch.tensor([2, 9, 1, 9, -1], dtype=dtype, device=device)[::2]
    if dtype is torch.float32:  # Weights of another type or stride go through the host.
        weights = weights.contiguous()
    out = torch.full((2, 10), -7, dtype=dtype, device=device)
    offsets = torch.tensor([0, 1, 3], device=device)
    features = [es.Feature(table, ids[:2]), es.Feature(table, ids, offsets, "sum", weights)]
    assert table.fleet.lookup(features, [out[:, 1:5], out[:, 6:]]) == []
    assert out.tolist() == [
        [-7, 4, 5, 6, 7, -7, 8, 10, 12, 14],
        [-7, 8, 9, 10, 11, -7, -4, -4, -4, -4],
    ]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
def test_gradients_of_any_layout_count_as_their_values(table, device, dtype):
    base = torch.arange(24, dtype=dtype, device=device).requires_grad_()
    gradients = [
        base[1:9].view(2, 4),
        base[:8].view(4, 2).T,
        base.view(2, 12)[:, 3:7],
        base.view(2, 12)[:, ::3],
        base[5].expand(2, 4),
        torch._neg_view(base[:8].view(2, 4)),
    ]
    ids = torch.tensor([6, 1], device=device)
    table.fleet.update([es.Feature(table, ids)] * len(gradients), gradients)
    expected = WEIGHTS[[6, 1]] - sum(gradient.float().cpu() for gradient in gradients)
    assert table.lookup([6, 1]).tolist() == expected.tolist()


@pytest.mark.parametrize("gradient_on_host", [False, True])
def test_a_saved_feature_keeps_its_own_ids_and_rows(table, device, gradient_on_host):
    ids, offsets, weights = (torch.tensor(x, device=device) for x in ([1, 2], [0, 2], [1.0, 2.0]))
    feature = es.Feature(table, ids, offsets, "sum", weights, by_rows=True)
    gradient = torch.ones(1, 4, device="cpu" if gradient_on_host else device)
    saved = table.fleet.lookup([feature], [torch.empty(1, 4, device=device)], save=True)
    ids.zero_()
    table.fleet.update(saved, [gradient])
    assert table.lookup([0, 1, 2])[:, 0].tolist() == [0, 3, 6]
    result = gradient.new_empty(2)
    table.fleet.per_sample_weight_gradients(saved[0], gradient, result)
    assert result.tolist() == [22, 38]


def test_a_prefetch_has_the_ids_and_the_rows_of_its_start(table, device):
    ids, out = torch.tensor([1, 2], device=device), torch.zeros(2, 4, device=device)
    ahead = table.fleet.prefetch([es.Feature(table, ids)], [out])
    table.fleet.prefetch([es.Feature(table, ids)], [out])  # Dropped at once.
    ids.zero_()
    with es.Writer(table.fleet, [table]) as writer:
        saved = table.fleet.lookup([es.Feature(table, [1])], [torch.empty(1, 4)], save=True)
        writer.step(saved, [torch.ones(1, 4)])
        saved = ahead.finish()
        assert out[:, 0].tolist() == [4, 8]
        writer.begin_step(saved, [out])
        out.zero_()
        assert table.lookup([1, 2])[:, 0].tolist() == [-1, 0]
        writer.wait()
    with pytest.raises(es.Error, match="finished before"):
        ahead.finish()


@pytest.mark.parametrize("path", ["cuda", "cuda-direct"])
@pytest.mark.parametrize("side_stream", [False, True])
def test_calls_follow_the_current_stream(table, side_stream, path):
    ids = torch.zeros(2, dtype=torch.long, device="cuda")
    out = torch.zeros(2, 4, device="cuda")
    for _ in range(2):  # The first time allocates and loads kernels, which wait for the GPU.
        ids.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
            torch.cuda._sleep(200_000_000)
            ids.fill_(3)
            assert table.lookup(ids)[:, 0].tolist() == [12, 12]
            torch.cuda._sleep(200_000_000)
            out.fill_(-1)
            table.fleet.lookup([es.Feature(table, ids - 2)], [out])
        torch.cuda.synchronize()
        assert out[:, 0].tolist() == [4, 4]


def test_batches_grow_on_cuda_shards(cuda_fleet):
    table = cuda_fleet.table("t", rows=50_000, dim=64, optimizer=es.SGD(1), sharding="rows")
    for count in (10, 50_000, 3_000):
        ids = torch.randperm(table.rows, device="cuda")[:count]
        values = torch.randn(count, 128, device="cuda")
        table.write(ids, weights=values[:, :64])
        table.update(ids, values[:, 64:])
        assert torch.equal(table.lookup(ids), values[:, :64] - values[:, 64:])
