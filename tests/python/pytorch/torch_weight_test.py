"""Whole tables in the trainer: `weight="gather"`, `max_norm`, and back to a plain model."""

import copy
from collections import OrderedDict

import embedshard as es
import embedshard.torch
import pytest
import torch
from torch import nn
from twins import Model, PackedModel, assert_close, batch, fleet_on, make_twins, rows_of

on_each_device = pytest.mark.parametrize("device", ["cpu", "cuda"])


class Ranker(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.items = nn.Embedding(9, 4, **options)
        self.head = nn.Linear(4, 9)
        self.head.weight = self.items.weight

    def forward(self, ids):
        hidden = self.items(ids).tanh().sum(1)
        logits = self.head(hidden) + hidden @ self.items.weight[:, :4].T
        penalty = sum(m.weight.norm() for m in self.modules() if isinstance(m, nn.Embedding))
        return nn.functional.cross_entropy(logits, ids[:, 0]) + 0.1 * penalty


def gathered(fleet, device="cpu", **options):
    plain, ours = Ranker(**options).to(device), Ranker(**options).to(device)
    return plain, ours, es.torch.offload(ours, fleet, es.SGD(0.1), weight="gather")


def train_both(plain, ours, sparse, forward):
    dense = [torch.optim.SGD(model.parameters(), 0.1) for model in (plain, ours)]
    for model, optimizer in ((plain, dense[0]), (ours, es.torch.combine(dense[1], sparse))):
        for step in range(3):
            forward(model, step).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(es.torch.full_state_dict(ours), plain.state_dict())


@on_each_device
@pytest.mark.parametrize("padding_idx", [None, 0])
def test_a_full_softmax_a_tied_head_and_a_penalty(request, device, padding_idx):
    twins = gathered(fleet_on(request, device), device, padding_idx=padding_idx)
    train_both(*twins, lambda model, step: model(batch(step, device)[1]))


def assign(module):
    module.weight.data = torch.arange(36.0).view(9, 4)


@torch.no_grad()
def set_rows(module):
    module.weight[2:4] = 7
    module.weight[5].mul_(2)


@torch.inference_mode()
def in_inference(module):
    module.weight.data.fill_(3)


@pytest.mark.parametrize(
    "write",
    [
        lambda module: nn.init.xavier_normal_(module.weight),
        lambda module: nn.init.uniform_(module.weight.data),
        lambda module: module.weight.data.normal_(0, 0.02),
        lambda module: module.weight.data[0].zero_(),
        lambda module: module.reset_parameters(),
        assign,
        set_rows,
        in_inference,
    ],
)
def test_writes_reach_the_table(fleet, write):
    plain, ours, _ = gathered(fleet, padding_idx=0)
    for model in (plain, ours):
        torch.manual_seed(1)
        write(model.items)
    assert_close(rows_of(ours.items), plain.items.weight, 0)


def test_what_cannot_reach_the_table_raises(fleet):
    plain, ours, sparse = gathered(fleet)
    with pytest.raises(es.Error, match="tie modules before offload"):
        ours.items.weight = nn.Parameter(torch.zeros(9, 4))
    with pytest.raises(es.Error, match=r"shape \(9, 4\)"):
        ours.items.weight.data = torch.zeros(3, 4)
    with pytest.raises(ValueError, match="read-only"):
        ours.items.weight.detach().numpy()[0] = 1
    for use in (lambda weight: weight.grad, lambda weight: weight.register_hook(print)):
        with pytest.raises(es.Error, match="summed on the shards"):
            use(ours.items.weight)
    with pytest.raises(es.Error, match="a copy"):
        copy.deepcopy(ours).items.reset_parameters()
    nn.Embedding.from_pretrained(ours.items.weight)  # Which freezes only its own alias.
    assert ours.items.flag.requires_grad
    ours.head.weight = ours.items.weight
    old, snapshot = ours.items.weight, copy.deepcopy(ours.items.weight)
    ours(batch(0)[1]).backward()
    sparse.step()
    with pytest.raises(es.Error, match=r"read the module's .weight again"):
        old.sum()
    assert_close(snapshot, plain.items.weight, 0)
    ours.items.weight.requires_grad = False
    assert not ours.items(batch(0)[1]).requires_grad


def test_errors_name_gather_and_its_limit(fleet):
    with pytest.raises(es.InvalidArgumentError, match=r"'head.weight'.*weight='gather'"):
        es.torch.offload(Ranker(), fleet, es.SGD())
    _, side = make_twins(fleet)
    with pytest.raises(es.Error, match="weight='gather'"):
        side.model.users.weight  # noqa: B018
    _, side = make_twins(fleet, prefix="small/", weight="gather", gather_limit=150)
    assert side.model.tags.weight.shape == (9, 4)
    with pytest.raises(es.Error, match="192 bytes, and gather_limit is 150"):
        side.model.users.weight  # noqa: B018
    with pytest.raises(es.InvalidArgumentError, match="want 'gather' or None"):
        make_twins(fleet, weight=True)


@on_each_device
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("norm_type", [1.0, 2.0])
def test_max_norm_shortens_the_rows_that_are_named(request, device, kind, norm_type):
    plain = nn.Sequential(kind(30, 4, max_norm=1.5, norm_type=norm_type), nn.Linear(4, 1)).to(
        device
    )
    ours = copy.deepcopy(plain)
    sparse = es.torch.offload(ours, fleet_on(request, device), es.SGD(0.1))
    train_both(
        plain, ours, sparse, lambda model, step: model(batch(step, device)[1]).square().sum()
    )
    with pytest.raises(es.InvalidArgumentError, match="max_norm cannot be prefetched"):
        ours[0].prefetch(batch(0, device)[1])


@pytest.mark.parametrize("kind", [Model, PackedModel])
def test_a_full_state_loads_into_the_model_as_it_was_and_as_it_is(fleet, kind):
    _, side = make_twins(fleet, model_type=kind)

    def step():
        side.model(*batch(0)).backward()
        side.step()

    step()
    best, want = copy.deepcopy(es.torch.full_state_dict(side.model)), side.model(*batch(1))
    step()
    for model in (kind(), side.model):
        model.load_state_dict(best)
        assert_close(model(*batch(1)), want)


@on_each_device
def test_onload_gives_a_plain_model_that_trains_on(request, device):
    plain, ours, sparse = gathered(fleet_on(request, device), device, padding_idx=0)
    ids = batch(0, device)[1]
    train_both(plain, ours, sparse, lambda model, _: model(ids))
    es.torch.onload(ours)
    assert (type(ours.items), type(ours.head)) == (nn.Embedding, nn.Linear)
    assert ours.head.weight is ours.items.weight
    assert vars(ours.items).keys() == vars(plain.items).keys()
    for model in (plain, ours):
        model(ids).backward()
    assert_close([p.grad for p in ours.parameters()], [p.grad for p in plain.parameters()])


def test_onload_refuses_what_has_no_plain_form_and_changes_nothing(fleet):
    with pytest.raises(es.InvalidArgumentError, match="PackedCollection works only on a fleet"):
        es.torch.onload(make_twins(fleet, model_type=PackedModel)[1].model)
    model = Model()
    keyed = {"table_options": lambda path, _: {"capacity": 99} if path == "tags" else {}}
    es.torch.offload(model, fleet, es.SGD(), **keyed)
    with pytest.raises(es.InvalidArgumentError, match=r"'tags' is keyed.*export"):
        es.torch.onload(model)
    assert isinstance(model.users, es.torch.Embedding)


@pytest.mark.parametrize("kind", [Model, PackedModel])
def test_attach_reads_with_a_read_only_token_while_a_trainer_goes_on(tmp_path, kind):
    for name in ("all", "read"):
        (tmp_path / name).write_text(name * 8)
    flags = [f"--token_file={tmp_path}/all", f"--read_only_token_file={tmp_path}/read"]
    full, limited = (es.Credentials(token_file=tmp_path / name) for name in ("all", "read"))
    with es.local_fleet(1, "cpu", server_flags=flags, credentials=full) as fleet:
        _, side = make_twins(fleet, model_type=kind, prefix="job/")
        reader = kind()
        es.torch.attach(reader, es.connect(fleet.addresses, credentials=limited), "job/")
        for step in range(2):
            side.model(*batch(step)).backward()
            side.step()
            reader.load_state_dict(side.model.state_dict())
            assert_close(reader(*batch(5)), side.model(*batch(5)))
        assert_close(es.torch.full_state_dict(reader), es.torch.full_state_dict(side.model), 0)


def test_an_attached_model_changes_nothing_even_with_a_full_token(fleet):
    plain, ours, _ = gathered(fleet, max_norm=1.0)
    before, ids = rows_of(ours.items), batch(0)[1]
    reader = Ranker(max_norm=1.0)
    es.torch.attach(reader, fleet, weight="gather")
    assert_close(reader.items(ids), plain.items(ids))
    with pytest.raises(es.Error, match="attached"):
        reader.items.weight.data.zero_()
    with pytest.raises(RuntimeError, match="attached"):
        reader.load_state_dict(plain.state_dict())
    with pytest.raises(es.InvalidArgumentError, match="attached"):
        es.torch.Optimizer(reader)
    assert_close(rows_of(ours.items), before, 0)
    with pytest.raises(es.InvalidArgumentError, match="it is 9 by 4, and its module 10 by 4"):
        es.torch.attach(nn.Sequential(OrderedDict(items=nn.Embedding(10, 4))), fleet)
    with pytest.raises(es.Error, match="'users'"):
        es.torch.attach(Model(), fleet)


@pytest.mark.parametrize("rounded_by", ["wire", "cast"])
def test_a_write_leaves_the_other_rows_unrounded(fleet, rounded_by):
    module = nn.Embedding(9, 4)
    want = module.weight.detach().clone()
    with es.connect(
        fleet.addresses, wire_dtype="bfloat16" if rounded_by == "wire" else None
    ) as own:
        es.torch.offload(module, own, es.SGD(), weight="gather")
        if rounded_by == "cast":
            module.bfloat16()
        module.weight.data[3] = want[3] = 7
        assert_close(rows_of(module), want, 0)


def test_a_packed_members_weight_has_the_guards_of_its_collection(fleet):
    packed = es.torch.PackedCollection({"a": nn.Embedding(3, 2), "b": nn.Embedding(3, 2)})
    sparse = es.torch.offload(packed, fleet, es.SGD(1), weight="gather")
    weights = [packed[name].weight for name in "ab"]
    for weight in weights * 2:
        weight.data.fill_(1)
    batch = es.torch.Jagged(["a", "b"], torch.tensor([0, 0]), torch.arange(3))
    packed(batch).values().sum().backward()
    sparse.step()
    with pytest.raises(es.Error, match="read before its rows changed"):
        weights[0].data[2] = 5
    sparse._ranks.size = 2
    with pytest.raises(es.Error, match="several ranks share it"):
        packed["a"].weight.data[2] = 5
    assert rows_of(packed["a"])[:, 0].tolist() == [0, 1, 1]


@pytest.mark.parametrize("weight", [None, "gather"])
def test_num_embeddings_follows_the_table(fleet, weight):
    module = nn.Embedding(3, 2)
    es.torch.offload(module, fleet, es.SGD(), weight=weight)
    module.table.alter(rows=5)
    assert module.num_embeddings == 5
    with es.connect(fleet.addresses) as other:
        other.table(module.table.name).alter(rows=8)
    es.torch.onload(module)
    assert module.num_embeddings == len(module.weight) == 8
