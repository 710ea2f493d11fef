"""PackedCollection. torch_optimizer_test.py runs its training loops."""

import copy
import pickle

import embedshard as es
import pytest
import torch
from scrape import lookups
from torch import nn
from twins import PackedModel, assert_close, batch, jagged_of, make_twins, on_every_way, rows_of

ROWS = 20


def twins(fleet, plain, device="cpu"):
    """Returns the modules in a collection on the fleet, and its optimizer."""
    nn.ModuleDict(plain).to(device)
    packed = es.torch.PackedCollection(copy.deepcopy(plain))
    return packed, es.torch.offload(packed, fleet, es.SGD(lr=1.0))


def ragged(keys, device="cpu", bags=5):
    features = {}
    for key in keys:
        offsets = nn.functional.pad(torch.randint(4, (bags,)).cumsum(0), (1, 0))
        features[key] = torch.randint(ROWS, (int(offsets[-1]),)).to(device), offsets.to(device)
    return features


def bag(dim=2, mode="sum", **options):
    return nn.EmbeddingBag(ROWS, dim, mode=mode, include_last_offset=True, **options)


def assert_same_step(plain, packed, sparse, want, got):
    assert_close(got, want)
    gradient = torch.randn_like(want)
    for output in (want, got):
        output.backward(gradient)
    sparse.step()
    for module in set(plain.values()):
        if module.weight.grad is not None:
            module.weight.data -= module.weight.grad
        module.zero_grad()
    for name, module in plain.items():
        assert_close(rows_of(packed[name]), module.weight)


@on_every_way
@pytest.mark.parametrize("last_mode", ["mean", "max"])
def test_mixed_widths_modes_and_shared_tables_with_keys_in_any_order(way_fleet, device, last_mode):
    torch.manual_seed(0)
    shared = bag(3)
    plain = {"a": shared, "b": bag(8, "mean", padding_idx=1), "c": shared, "d": bag(1, last_mode)}
    packed, sparse = twins(way_fleet, plain, device)
    for keys in ("abcd", "dxcab", "abcd"):
        features = ragged(keys, device)
        if "x" in keys:  # No feature reads it, so it may have any ids.
            features["x"][0].fill_(-5)
        before = lookups(way_fleet)
        output = packed(jagged_of(features))
        assert lookups(way_fleet) - before <= way_fleet.shard_count
        parts = {name: module(*features[name]) for name, module in plain.items()}
        assert (output.keys(), output.length_per_key()) == (list("abcd"), [3, 8, 3, 1])
        assert_close(output.to_dict(), parts)
        assert_close(output["c"], parts["c"])
        assert_same_step(plain, packed, sparse, torch.cat([*parts.values()], 1), output.values())


@on_every_way
def test_unpooled_features_are_one_matrix_of_rows(way_fleet, device):
    torch.manual_seed(0)
    plain = {"a": nn.Embedding(ROWS, 4), "b": nn.Embedding(ROWS, 4, padding_idx=0)}
    packed, sparse = twins(way_fleet, plain, device)
    for bags in (5, 1, 0):
        features = ragged("bxa", device, bags)
        output = packed(jagged_of(features))
        parts = {name: module(features[name][0]) for name, module in plain.items()}
        assert_close(output.to_dict(), parts)
        assert_same_step(plain, packed, sparse, torch.cat([*parts.values()]), output.values())


@on_every_way
@pytest.mark.parametrize("learned", [False, True])
def test_per_sample_weights_scale_rows_and_get_gradients(way_fleet, device, learned):
    torch.manual_seed(0)
    plain = {"a": bag(3), "b": bag(4)}
    packed, sparse = twins(way_fleet, plain, device)
    features = ragged("bxa", device)
    sizes = [len(ids) for ids, _ in features.values()]
    theirs = torch.randn(sum(sizes), device=device, requires_grad=learned)
    ours = theirs.detach().clone().requires_grad_(learned)
    weights = dict(zip(features, theirs.split(sizes), strict=True))
    want = torch.cat([module(*features[name], weights[name]) for name, module in plain.items()], 1)
    assert_same_step(plain, packed, sparse, want, packed(jagged_of(features, ours)).values())
    assert_close(ours.grad, theirs.grad)


@on_every_way
def test_a_table_is_frozen_by_itself_or_with_all(way_fleet, device):
    plain = {"a": bag(), "b": bag()}
    packed, sparse = twins(way_fleet, plain, device)
    model, kept = nn.Sequential(packed), packed["a"]

    def trained():
        before = way_fleet.status()
        output = packed(jagged_of(ragged("ab", device))).values()
        if output.requires_grad:
            output.sum().backward()
        sparse.step()
        return "".join(n for n, now in way_fleet.status().items() if now.steps != before[n].steps)

    assert trained() == "ab"
    packed["a"].requires_grad_(False)
    assert trained() == "b"
    model.requires_grad_(False)
    assert trained() == ""
    model.requires_grad_(True)
    assert trained() == "b"  # Code that freezes a model for a while does not thaw it.
    packed.requires_grad_(True)
    assert trained() == "ab"
    model.requires_grad_(False)
    kept.requires_grad_(True)
    assert packed.flag.requires_grad  # At once, as DDP would look now.
    assert trained() == "a"
    packed.requires_grad_(True)
    for parameter in packed.double()["b"].parameters():
        parameter.requires_grad = False
    assert trained() == "a"


def test_it_is_one_parameter_and_one_node_and_has_no_state(fleet):
    packed, sparse = twins(fleet, {f"f{index}": bag() for index in range(9)})
    assert [name for name, _ in packed.named_parameters()] == ["flag"]
    assert len(sparse.param_groups) == 9
    assert packed.state_dict() == {}
    values = packed(jagged_of(ragged(f"f{index}" for index in range(9)))).values()
    assert [node.variable for node, _ in values.grad_fn.next_functions if node] == [packed.flag]
    values.relu_().sum().backward()
    assert packed.flag.grad.item() < 0


def test_the_state_of_the_model_before_it_was_offloaded_loads(fleet):
    plain, ours = make_twins(fleet, model_type=PackedModel)
    nn.init.normal_(plain.model.tags.weight)
    ours.model.load_state_dict(plain.model.state_dict())
    assert_close(rows_of(ours.model.tags), plain.model.tags.weight, 0)


@on_every_way
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_output_has_the_type_of_the_collection(way_fleet, device, dtype):
    plain = {"a": bag(3), "b": bag(5)}
    packed, sparse = twins(way_fleet, plain, device)
    features = ragged("ab", device)
    output = packed.to(dtype)(jagged_of(features)).values()
    want = torch.cat([module(*features[name]) for name, module in plain.items()], 1)
    torch.testing.assert_close(output.float(), want.to(dtype).float(), atol=1e-5, rtol=1e-2)
    assert output.dtype is dtype
    output.sum().backward()
    sparse.step()
    want.sum().backward()
    assert_close(rows_of(packed["b"]), plain["b"].weight - plain["b"].weight.grad)


def test_a_copy_reads_the_same_rows_and_is_frozen_apart(fleet):
    plain, ours = make_twins(fleet, model_type=PackedModel)
    ours.model(*batch(0))
    twin = copy.deepcopy(ours.model).requires_grad_(False)
    assert_close(twin(*batch(0)), plain.model(*batch(0)))
    ours.model(*batch(0)).backward()
    ours.step()
    assert fleet.status()["packed.users"].steps == [1, 1]


def test_a_member_trains_by_itself_only_if_the_model_has_it_too(fleet):
    module = es.torch.Embedding(fleet.table("t", rows=3, dim=1, optimizer=es.SGD(1)))
    packed, ids = es.torch.PackedCollection({"a": module}), torch.tensor([[1]])
    before = rows_of(module)
    sparse = es.torch.Optimizer(packed)
    with pytest.raises(es.Error, match=r"'t'.*an attribute of the model"):
        module(ids).sum().backward()
    sparse = es.torch.Optimizer(nn.ModuleList([packed, module]))
    (module(ids).sum() + packed(jagged_of({"a": ids})).values().sum()).backward()
    sparse.step()
    assert_close(rows_of(module) - before, torch.tensor([[0.0], [-2], [0]]))


def ints(*values):
    return torch.tensor(values, dtype=torch.int64)


@on_every_way
@pytest.mark.parametrize(
    ("keys", "ids", "offsets", "weights", "message"),
    [
        ("ab", ints(1, 2, 77), ints(0, 2, 3), None, "table 'b'.*77"),
        ("ba", ints(1, 2, -1), ints(0, 2, 3), None, "table 'a'.*-1"),
        ("ab", ints(1, 2, 3), ints(0, 4, 3), None, "offsets"),
        ("ab", ints(1, 2, 3), ints(1, 2, 3), None, "offsets"),
        ("ab", ints(1, 2, 3), ints(0, 1, 2), None, "offset"),
        ("ab", ints(1, 2, 3), ints(0, -(2**40), 3), None, "offsets"),
        ("ab", ints(1, 2, 3), ints(0, 1, 2, 3), None, "4 offsets.*2 keys"),
        ("ab", ints(1, 2, 3), ints(), None, "offsets"),
        ("ab", ints(1, 2), ints(0, 1, 2), torch.ones(3), "3 per_sample_weights"),
        ("ab", ints(1, 2), ints(0, 1, 2), torch.tensor([1, torch.nan]), "table 'b'.*per_sample"),
        ("ab", torch.ones(2), ints(0, 1, 2), None, "float32"),
        ("ab", ints(1, 2)[None], ints(0, 1, 2), None, "2 dimensions"),
        ("ax", ints(1, 2), ints(0, 1, 2), None, r"lacks the features \['b'\]"),
        ("aba", ints(1, 2, 3), ints(0, 1, 2, 3), None, r"\['a'\] more than once"),
    ],
)
def test_a_bad_batch_is_refused_with_its_cause(
    way_fleet, device, keys, ids, offsets, weights, message
):
    packed, _ = twins(way_fleet, {"a": bag(), "b": bag()}, device)
    before = lookups(way_fleet)
    with pytest.raises(es.InvalidArgumentError, match=message):
        packed(es.torch.Jagged(list(keys), ids, offsets, weights).to(device))
    assert lookups(way_fleet) == before
    assert packed(jagged_of(ragged("ab", device))).values().shape == (5, 4)


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ({}, "at least one"),
        ({"a": bag(), "b": nn.Embedding(3, 2)}, "'b' is unpooled.*'a' is pooled"),
        ({"a": nn.Embedding(3, 2), "b": nn.Embedding(3, 5)}, "width 5.*width 2"),
        ({"a": nn.Linear(1, 1)}, "got Linear"),
    ],
)
def test_modules_that_cannot_share_an_output_are_refused(modules, message):
    with pytest.raises(es.InvalidArgumentError, match=message):
        es.torch.PackedCollection(modules)


def test_other_misuse_names_the_remedy(fleet):
    features = jagged_of(ragged("ab"), torch.ones(1))
    with pytest.raises(es.InvalidArgumentError, match="offload the model"):
        es.torch.PackedCollection({"a": bag()})(features)
    packed, _ = twins(fleet, {"a": bag(), "b": bag(mode="mean")})
    with pytest.raises(es.InvalidArgumentError, match="got dict"):
        packed(ragged("ab"))
    with pytest.raises(es.InvalidArgumentError, match=r"table 'b'.*need sum pooling"):
        packed(jagged_of({"a": ints(1)[None], "b": ints(2)[None]}, torch.ones(2)))
    with pytest.raises(KeyError, match="'c'"):
        packed(pickle.loads(pickle.dumps(jagged_of(ragged("ab")))))["c"]


@on_every_way
def test_a_dropped_table_is_named_and_the_others_still_train(way_fleet, device):
    packed, sparse = twins(way_fleet, {"a": bag(), "b": bag()}, device)
    way_fleet.table("other", rows=1, dim=1, optimizer=es.SGD())
    features = jagged_of({"a": ints(1)[None], "b": ints(2)[None]}).to(device)
    before = rows_of(packed["a"])[1]
    packed(features).values().sum().backward()
    way_fleet.drop("other")  # The shard then no longer trusts the ticket.
    sparse.step()
    assert_close(rows_of(packed["a"])[1], before - 1)
    way_fleet.drop("b")
    with pytest.raises(es.Error, match="'b'"):
        packed(features)


@pytest.mark.parametrize("order", [1, -1])
def test_thawing_a_model_that_also_has_a_member_thaws_all_that_it_froze(fleet, order):
    packed, _ = twins(fleet, {name: bag() for name in "abc"})
    model = nn.ModuleList([packed["a"], packed][::order])

    def thawed():
        return "".join(n for n in "abc" if packed.flag.requires_grad & packed[n].flag.requires_grad)

    packed["c"].requires_grad_(False)
    for _ in range(2):
        model.requires_grad_(False)
        assert thawed() == ""
        model.requires_grad_(True)
        assert thawed() == "ab"
    model.requires_grad_(False)
    packed["a"].requires_grad_(True)
    model.load_state_dict(model.state_dict(), assign=True)
    assert thawed() == "a"
    model.requires_grad_(True)
    assert thawed() == "ab"
