import copy

import embedshard as es
import pytest
import torch
from embedshard.torch import _offload
from torch import nn
from twins import Model, assert_close, batch, fleet_on, make_twins, on_both_devices, rows_of

SGD = es.SGD(lr=0.1)
IDS = torch.tensor([[1, 2], [2, 3]])


def test_tied_and_frozen_modules_stay_so(fleet):
    plain = nn.ModuleDict({"a": nn.Embedding(5, 2), "b": nn.EmbeddingBag(5, 2)})
    plain.b.weight, plain.again = plain.a.weight, plain.a
    plain.frozen = nn.Embedding.from_pretrained(torch.randn(5, 2))
    ours = copy.deepcopy(plain)
    optimizers = torch.optim.SGD([plain.a.weight], lr=0.1), es.torch.offload(ours, fleet, SGD, "m/")
    assert list(fleet.tables()) == ["m/a", "m/frozen"]
    for model, optimizer in zip((plain, ours), optimizers, strict=True):
        sum(module(IDS).square().sum() for module in model.values()).backward()
        optimizer.step()
    for name in plain:
        assert_close(rows_of(ours[name]), plain[name].weight)
    clone = copy.deepcopy(ours)
    assert clone.a.flag is clone.b.flag and clone.a.flag is not ours.a.flag


def test_a_meta_module_gets_its_rows_from_the_shards(fleet):
    model = nn.Embedding(2000, 8, padding_idx=3, device="meta")
    sparse = es.torch.offload(model, fleet, SGD)
    before = rows_of(model)
    assert before[3].eq(0).all() and 0.95 < before.std() < 1.05
    model(torch.tensor(1)).sum().backward()
    sparse.step()
    assert_close(rows_of(model)[1], before[1] - 0.1)


@pytest.mark.filterwarnings("ignore:.*is on the fleet already")
def test_a_second_launch_keeps_the_training_unless_told_otherwise(fleet):
    _, ours = make_twins(fleet)
    ours.model(*batch(0)).backward()
    ours.step()
    trained = rows_of(ours.model.users)
    assert torch.equal(rows_of(make_twins(fleet)[1].model.users), trained)
    with pytest.raises(es.Error, match="already has"):
        make_twins(fleet, if_exists="error")
    with pytest.raises(ValueError, match=r"users.*dim"):
        es.torch.offload(nn.ModuleDict({"users": nn.Embedding(12, 5)}), fleet, SGD)
    plain, fresh = make_twins(fleet, if_exists="replace")
    assert torch.equal(rows_of(fresh.model.users), plain.model.users.weight)


def test_an_upload_that_was_cut_short_is_made_again(fleet, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_offload, "upload", interrupt)
        make_twins(fleet)
    plain, ours = make_twins(fleet)
    assert torch.equal(rows_of(ours.model.users), plain.model.users.weight)
    assert list(fleet.tables()) == ["tags", "users"]


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


def tied_to_a_linear_layer():
    pair = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5))
    pair[1].weight = pair[0].weight
    return pair


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Scaled(5, 2), "Scaled"),
        (lambda: nn.Embedding(5, 2).double(), "float64"),
        (lambda: nn.Embedding(5, 5000), "5000"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Embedding(5, 2)), "Parametrized"),
        (tied_to_a_linear_layer, "odd.1.weight"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name_before_anything_changes(fleet, make, cause):
    model = nn.ModuleDict({"fine": nn.Embedding(5, 2), "odd": make()})
    with pytest.raises(ValueError, match=f"'odd.*{cause}"):
        es.torch.offload(model, fleet, SGD)
    assert type(model.fine) is nn.Embedding and not fleet.tables()
    es.torch.offload(model, fleet, SGD, include=["fine"])
    assert list(fleet.tables()) == ["fine"]


def test_include_is_a_list_of_known_paths_or_a_function(fleet):
    with pytest.raises(ValueError, match="usres"):
        es.torch.offload(Model(), fleet, SGD, include=["usres"])
    es.torch.offload(Model(), fleet, SGD, include=lambda _, module: module.num_embeddings > 10)
    assert list(fleet.tables()) == ["users"]


def test_using_weight_raises_and_names_the_module(fleet):
    model = Model()
    held = model.users
    es.torch.offload(model, fleet, SGD, prefix="p/")
    with pytest.raises(es.Error, match="Embedding 'users' has no weight"):
        _ = held.weight
    with pytest.raises(es.Error, match="'tags'"):
        model.tags.weight = nn.Parameter(torch.zeros(9, 4))


@on_both_devices
def test_the_result_can_be_moved_copied_saved_and_loaded(request, device):
    plain, ours = make_twins(fleet_on(request, device))
    for side in (plain, ours):
        side.model.to(device)(*batch(0, device)).backward()
        side.step()
    want = plain.model(*batch(1, device))
    assert_close(copy.deepcopy(ours.model)(*batch(1, device)), want)
    assert list(ours.model.state_dict()) == ["head.weight", "head.bias"]
    ours.model.load_state_dict(ours.model.state_dict())
    assert_close(ours.model(*batch(1, device)), want)

    old = Model().to(device)
    ours.model.load_state_dict(old.state_dict())
    assert_close(ours.model(*batch(1, device)), old(*batch(1, device)))
    with pytest.raises(RuntimeError, match=r"users.weight is \(3, 4\)"):
        ours.model.load_state_dict(old.state_dict() | {"users.weight": torch.zeros(3, 4)})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_module_keeps_its_type_and_trains(fleet, dtype):
    model = nn.Embedding.from_pretrained(torch.ones(5, 2, dtype=dtype), freeze=False)
    sparse = es.torch.offload(model, fleet, es.SGD(lr=0.25))
    for _ in range(2):
        model(torch.tensor([1])).sum().backward()
    sparse.step()
    assert model(IDS).dtype is dtype
    assert rows_of(model)[:, 0].tolist() == [1, 0.5, 1, 1, 1]


@on_both_devices
@pytest.mark.filterwarnings("ignore:.*is on the fleet already")
def test_a_keyed_table_keeps_the_weights_and_takes_any_id(request, device):
    def options(path, module):
        return {"capacity": 100, "init": es.Constant(3)} if path == "users" else {}

    fleet = fleet_on(request, device)
    plain, ours = make_twins(fleet, device, table_options=options)
    for side in (plain, ours):
        side.model(*batch(0, device)).backward()
        side.step()
    users = ours.model.users
    assert users.table.keyed and not ours.model.tags.table.keyed
    assert_close(users.table.lookup(torch.arange(12)), plain.model.users.weight)
    users(torch.tensor([[2**64 - 1]], dtype=torch.uint64, device=device)).sum().backward()
    ours.sparse.step()
    assert_close(users(torch.tensor([-1, -2], device=device))[:, 0], torch.tensor([2.9, 3]))
    ours.model.load_state_dict(plain.model.state_dict())
    make_twins(fleet, device, table_options=options)  # Attaches.
    assert users.table.ids().tolist() == list(range(-1, 12))


@pytest.mark.parametrize(
    ("options", "message"), [({"dim": 3}, "table_options"), ({"capacity": 10}, "'users'.*12 rows")]
)
def test_bad_table_options_create_nothing(fleet, options, message):
    with pytest.raises(ValueError, match=message):
        make_twins(fleet, table_options=options)
    assert fleet.tables() == {}


def test_a_table_with_unknown_as_zeros_is_made_and_resumed(fleet):
    options = {"capacity": 10, "unknown_as_zeros": True}
    for _ in range(2):
        module = nn.Embedding(0, 2)
        es.torch.offload(module, fleet, SGD, if_exists="attach", table_options=options)
        assert not module(IDS).any()
