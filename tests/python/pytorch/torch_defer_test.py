"""With defer=True, separate modules share a round trip and nothing else changes."""

import copy
import ctypes
import io
import pickle

import embedshard as es
import numpy as np
import pytest
import torch
from scrape import lookups
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import assert_close, near_and_far, rows_of


def twins(fleet, device="cpu", count=2):
    torch.manual_seed(0)
    plain = nn.ModuleList(nn.Embedding(6, 4) for _ in range(count)).to(device)
    ours = copy.deepcopy(plain)
    sparse = es.torch.offload(ours, fleet, es.SGD(lr=1.0), defer=True)
    return plain, ours, sparse, torch.tensor([1, 5, 1], device=device)


@pytest.mark.parametrize("way", ["in-process"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_26_modules_and_views_of_their_outputs_make_one_lookup(way_fleet, device, mode):
    plain, ours, _, ids = twins(way_fleet, device, 26)

    def model(modules):
        return [m(ids).unsqueeze(1).flatten(1)[:, 1:].t().reshape(3, 3) for m in modules]

    before = lookups(way_fleet)
    with mode():
        outputs = model(ours)
        assert [tuple(output.shape) for output in outputs] == [(3, 3)] * 26
        assert lookups(way_fleet) == before
        assert_close(torch.cat(outputs), torch.cat(model(plain)), 0)
    assert lookups(way_fleet) == before + 1


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def hooked(a, b):
    x = a()
    x.register_hook(lambda gradient: 3 * gradient)
    x.retain_grad()
    return x * b()


def through_a_view_in_place(a, b):
    x, y = a(), b()
    x[:, :2].mul_(2)
    x[0] = y[1]
    return x + y


def reshaped_in_place(a, b):
    x = a().unsqueeze_(0).transpose_(1, 2)
    assert x.shape == (1, 4, 3)
    return x @ b()


def data_replaced(a, b):
    x = a()
    x.data = x.data.sign()
    x.data.add_(1)
    return x * b()


def unread(a, b):
    a()
    return b()


def in_checkpoint(reentrant):
    def use(a, b):
        return checkpoint(lambda y: (a() * y).sin(), b(), use_reentrant=reentrant)

    return use


def saved_elsewhere(a, b):
    with torch.autograd.graph.save_on_cpu():
        return a() * b()


def under_autocast(a, b):
    x, y = a(), b()
    with torch.autocast(x.device.type, torch.bfloat16):
        return (x @ y.T).float()


def compiled(a, b):
    torch.compiler.reset()
    return torch.compile(lambda x, y: torch.cat([x, y.sin()]).relu(), backend="aot_eager")(a(), b())


USES = {
    "custom function": lambda a, b: Cube.apply(a()) + Reverse.apply(b()),
    "hooks": hooked,
    "in place": lambda a, b: a().add_(1).mul_(b()).relu_(),
    "through a view in place": through_a_view_in_place,
    "reshaped in place": reshaped_in_place,
    "data replaced": data_replaced,
    "never read": unread,
    "read only by backward": lambda a, b: a(),
    "split": lambda a, b: torch.stack([*a().unbind(0), *b().chunk(3)[1]]),
    "checkpoint": in_checkpoint(False),
    "reentrant checkpoint": in_checkpoint(True),
    "saved elsewhere": saved_elsewhere,
    "autocast": under_autocast,
    "compiled": compiled,
    "indexed": lambda a, b: a()[b()[:, 0].argsort()],
    "layers": lambda a, b: nn.functional.layer_norm(nn.functional.linear(a(), b()), [3]),
}


@near_and_far
@pytest.mark.parametrize("use", USES)
def test_a_use_gives_the_results_of_local_tables(way_fleet, device, use):
    plain, ours, sparse, ids = twins(way_fleet, device)
    results = []
    for first, second in (plain, ours):
        results.append(USES[use](lambda m=first: m(ids), lambda m=second: m(ids)))
        shape = results[-1].shape
        results[-1].backward(torch.arange(shape.numel(), device=device).cos().view(shape))
    sparse.step()
    assert_close(results[1].clone(), results[0])
    for local, module in zip(plain, ours, strict=True):
        gradient = 0 if local.weight.grad is None else local.weight.grad
        assert_close(rows_of(module), local.weight - gradient)


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()))


def at_its_address(x):
    if x.is_cuda:
        holder = type("Holder", (), {"__cuda_array_interface__": x.__cuda_array_interface__})
        assert holder.__cuda_array_interface__["data"][0] == x.data_ptr()
        return torch.as_tensor(holder(), device="cuda")
    return list((ctypes.c_float * x.numel()).from_address(x.data_ptr()))


READERS = {
    "numpy": lambda x: x.numpy(force=x.is_cuda),
    "asarray": lambda x: np.asarray(x.cpu()),
    "tolist": lambda x: x.tolist(),
    "item": lambda x: [element.item() for element in x.flatten()],
    "format": lambda x: [float(f"{element:.9g}") for element in x.flatten()],
    "dlpack": torch.from_dlpack,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "save": saved_and_loaded,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "address": at_its_address,
    "storage": lambda x: torch.empty(0, device=x.device).set_(x.untyped_storage()),
    "as_tensor": lambda x: torch.tensor(0.0).new_empty(x.shape).copy_(torch.as_tensor(x)),
}


@near_and_far
@pytest.mark.parametrize("reader", READERS)
def test_whatever_reads_the_memory_fetches_first(way_fleet, device, reader):
    plain, ours, _, ids = twins(way_fleet, device)
    output = ours[0](ids).detach()
    got = torch.as_tensor(READERS[reader](output), dtype=torch.float32)
    assert_close(got.clone().view(3, 4), plain[0](ids), 0)


def test_what_goes_past_its_methods_for_an_address_raises_and_names_the_option(fleet):
    plain, ours, _, ids = twins(fleet)
    for past in (torch.to_dlpack, torch.Tensor.data_ptr):
        with pytest.raises((RuntimeError, BufferError), match="defer=True"):
            past(ours[0](ids).detach())
    with pytest.raises(RuntimeError, match="requires grad"):
        ours[0](ids).numpy()
    assert repr(ours[0](ids).detach()) == repr(plain[0](ids).detach())


@near_and_far
def test_a_bad_id_raises_at_the_call_and_ids_may_be_overwritten_after_it(way_fleet, device):
    plain, ours, _, ids = twins(way_fleet, device)
    want, output = plain[0](ids), ours[0](ids)
    ids.fill_(6)
    with pytest.raises(es.InvalidArgumentError, match=r"table '1'.*6"):
        ours[1](ids)
    assert_close(output.clone(), want, 0)


@near_and_far
@pytest.mark.parametrize("change", ["step", "write", "update", "drop"])
def test_an_output_has_the_rows_of_its_call_whatever_changes_later(way_fleet, device, change):
    plain, ours, sparse, ids = twins(way_fleet, device)
    table = ours[0].table
    ours[0](ids).sum().backward()
    output = ours[0](ids)
    {
        "step": sparse.step,
        "write": lambda: table.write([1], weights=torch.zeros(1, 4)),
        "update": lambda: table.update([1], torch.ones(1, 4)),
        "drop": lambda: way_fleet.drop(table.name),
    }[change]()
    assert_close(output.clone(), plain[0](ids), 0)


def test_an_output_that_is_dropped_is_never_fetched(fleet):
    _, ours, sparse, ids = twins(fleet)
    before = lookups(fleet)
    ours[0](ids).view(-1)
    sparse.step()
    assert lookups(fleet) == before


def test_a_failed_fetch_fails_every_output_that_waited_each_time_it_is_read(fleet):
    plain, ours, _, ids = twins(fleet)
    outputs = [module(ids) for module in ours]
    with es.connect(fleet.addresses) as other:
        other.drop("1")
    for output in outputs * 2:
        with pytest.raises(es.Error, match="'1'"):
            output[0].sum()
    assert_close(ours[0](ids).clone(), plain[0](ids), 0)


def test_outputs_outlast_their_connection(fleet):
    with es.connect(fleet.addresses) as own:
        plain, ours, _, ids = twins(own)
        output = ours[0](ids)
    assert_close(output.clone(), plain[0](ids), 0)
    with pytest.raises(es.Error, match="closed"):
        ours[0](ids)


def test_lookups_too_large_for_one_message_go_in_several():
    with es.local_fleet(1, "cpu", server_flags=["--max_message_bytes=1MiB"]) as fleet:
        plain, ours, _, _ = twins(fleet, count=5)
        ids = torch.arange(30_000) % 6
        assert_close(torch.cat([m(ids) for m in ours]), torch.cat([m(ids) for m in plain]), 0)


@pytest.mark.parametrize("way", ["two-shards", "same-host", "in-process"])
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_reader_on_another_stream_than_the_caller_gets_the_rows(way_fleet, count):
    plain, ours, _, ids = twins(way_fleet, "cuda", count)
    caller, first, second = (torch.cuda.Stream() for _ in range(3))
    for _ in range(2):  # The first time allocates and loads kernels, which wait for the GPU.
        torch.cuda.synchronize()
        with torch.cuda.stream(caller):
            outputs = [module(ids) for module in ours]
            # As a tensor that was freed before the output took its place.
            torch.cuda._sleep(100_000_000)
            outputs[0]._inner.fill_(-1)
        copies = []
        for reader in (first, second):
            with torch.cuda.stream(reader):
                copies.append(torch.cat(outputs))
        torch.cuda.synchronize()
        assert_close(copies, [torch.cat([module(ids) for module in plain])] * 2, 0)
