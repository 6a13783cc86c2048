"""An unchanged script on a GPU, watched and tuned."""

import pytest

from tests.runtime.scripts.support import plain, train
from tests.runtime.scripts.test_tuning import ALL, CLASSIFIER

pytestmark = pytest.mark.gpu


@pytest.mark.ci
def test_watching_never_waits_and_varying_shapes_end_the_autotuning(tmp_path):
    source = """
    model, losses, searches = nn.Conv2d(3, 2, 1).cuda(), [], []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = [torch.ones(2, 3, size, size).cuda() for size in range(1, 13)]
    torch.cuda.set_sync_debug_mode("error")
    for batch in batches:
        losses.append((loss := model(batch).mean()).clone())
        loss.backward(), loss.detach().mul_(2)  # as an all-reduce would
        optimizer.step(), searches.append(torch.backends.cudnn.benchmark)
    torch.cuda.set_sync_debug_mode("default")
    show(losses=[loss.item() for loss in losses], searches=searches)
    """
    seen, errors, events = train(tmp_path, source)
    assert [each["loss"] for each in events("step")] == seen["losses"]
    assert seen["searches"] == [True] * 9 + [False] * 3 and "9 batches had 9 shapes" in errors


@pytest.mark.release
def test_the_scripts_own_autotuning_stays(tmp_path):
    source = """
    torch.backends.cudnn.benchmark = True
    list(DataLoader([torch.ones(size) for size in range(1, 20)]))
    show(searches=torch.backends.cudnn.benchmark)
    """
    assert train(tmp_path, source)[0] == {"searches": True}


@pytest.mark.release
@pytest.mark.parametrize("asks", ["backends.cudnn.deterministic = True", "use_deterministic_algorithms(True)"])
def test_a_script_that_asks_for_determinism_gets_no_autotuning(tmp_path, asks):
    source = f"torch.{asks}\nlist(DataLoader([1]))\nshow(searches=torch.backends.cudnn.benchmark)"
    assert train(tmp_path, source)[0] == {"searches": False}


@pytest.mark.ci
def test_only_what_can_be_pinned_is(tmp_path):
    source = """
    loader = DataLoader(torch.ones(2))
    next(iter(loader))
    on_both = DataLoader(TensorDataset(torch.ones(2).cuda(), torch.ones(2)))
    show(both=[each.is_pinned() for each in next(iter(on_both))], later=next(iter(loader)).is_pinned())
    """
    assert train(tmp_path, source, "--optimize")[0] == {"both": [False, True], "later": True}


@pytest.mark.release
def test_a_script_is_tuned(tmp_path):
    source = CLASSIFIER + "show(is_pinned=next(iter(DataLoader(torch.ones(2)))).is_pinned())\n"
    source += "show(step=optimizer.state_dict()['state'][0]['step'].device.type)"
    seen, errors, _ = train(tmp_path, source, "--optimize", *ALL)
    assert (seen["seen"], seen["dtype"], seen["has_kiln"]) == ([["torch.bfloat16", False]], "torch.float32", False)
    assert (seen["is_pinned"], seen["step"], seen["losses"][-1] < seen["losses"][0] / 2) == (True, "cpu", True)
    assert "fused-optimizer on" in errors


@pytest.mark.release
def test_the_scripts_own_compiling_autocast_and_scaler_win(tmp_path):
    source = """
    def fit(wrap, dtype):
        inner = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)).cuda()
        model, scaler, losses = wrap(inner), torch.amp.GradScaler(init_scale=4, enabled=bool(dtype)), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            with torch.autocast("cuda", dtype, enabled=bool(dtype)):
                loss = model(torch.ones(2, 4).cuda()).square().mean()
            scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            losses.append(loss.item())
        return losses
    show(compiled=fit(torch.compile, None), half=fit(lambda model: model, torch.float16))
    """
    seen, errors, events = train(tmp_path, source, "--precision=bf16")
    assert seen == plain(tmp_path)
    assert "the script has compiled" in errors and "the script sets its own precision" in errors
    assert [each["loss"] for each in events("step")][:4] == seen["compiled"]
