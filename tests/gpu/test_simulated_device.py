"""The simulated device must catch what it is there to catch."""

import pytest
import torch
from faults import with_free_memory
from parity import MANY
from rig import DEVICE, ROOMY, Rig, generate
from simulated_gpu.graphs import FreedMemory

from gspo_trainer.engines import snapshot
from gspo_trainer.engines.native import cache
from gspo_trainer.engines.native.engine import NativeEngine
from gspo_trainer.types import SamplingParams

pytestmark = pytest.mark.usefixtures("gpu")


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


def test_values_and_gradients_are_the_cpus():
    torch.manual_seed(0)
    on_host = torch.randn(5, 7, requires_grad=True)
    on_device = on_host.detach().to(DEVICE).requires_grad_()
    for values in (on_host, on_device):
        (values @ values.T).softmax(-1).square().sum().backward()
    assert on_device.grad.is_cuda and torch.equal(on_device.grad.cpu(), on_host.grad)


def test_mixed_devices_and_a_cpu_generator_are_refused():
    values = torch.ones(3, device=DEVICE)
    for mistake in [
        lambda: values + torch.ones(3),
        lambda: torch.cat([torch.ones(3), values]),
        lambda: values.index_select(0, torch.tensor([0])),
        lambda: torch.ones(3)[values.long()],
        lambda: values + torch.ones(3, device="cuda:1"),
    ]:
        with pytest.raises(RuntimeError, match="same device"):
            mistake()
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(3, device=DEVICE, generator=torch.Generator())
    assert (values * torch.tensor(2.0)).tolist() == [2, 2, 2]


def test_a_cpu_tensor_planted_in_the_decode_step_is_caught(zoo_folder, monkeypatch):
    rig, bias = Rig(zoo_folder("llama")), cache.visibility_bias
    monkeypatch.setattr(cache, "visibility_bias", lambda *given: bias(*given).cpu())
    with pytest.raises(RuntimeError, match="same device, but found cpu and cuda:0"):
        rig.sample()


def test_launches_syncs_and_matrix_work_are_counted(gpu):
    left, right = torch.ones(4, 8, device=DEVICE), torch.ones(8, 16, device=DEVICE)
    with gpu.counting() as tally:
        (left.half() @ right.half()).T.sum().item()
        (left @ right).nonzero()
    assert [each.name for each in tally.syncs] == ["aten._local_scalar_dense.default", "aten.nonzero.default"]
    assert len(tally.launches) == 6
    assert tally.flop_by_type() == {torch.float16: 2 * 4 * 8 * 16, torch.float32: 2 * 4 * 8 * 16}
    assert (tally.products[0].read, tally.products[0].written) == (2 * (32 + 128), 2 * 64)


def test_a_capture_runs_nothing_and_a_replay_runs_no_python():
    value, amounts, outputs = torch.ones(2, device=DEVICE), [10], []
    graph = captured(lambda: outputs.append(value.add_(amounts[0]) * 2))
    assert value.tolist() == [1, 1]
    amounts[0] = 1000
    graph.replay()
    graph.replay()
    assert (value.tolist(), [each.tolist() for each in outputs]) == ([21, 21], [[42, 42]])


@pytest.mark.parametrize(
    "sync",
    [
        lambda values: values.sum().item(),
        lambda values: values.tolist(),
        lambda values: values[values > 0],
        lambda values: values + torch.tensor([1.0, 2.0], device=DEVICE),
    ],
    ids=["item", "copy to the host", "mask", "copy from the host"],
)
def test_a_host_sync_inside_a_graph_is_caught(sync):
    values = torch.ones(2, device=DEVICE)
    with pytest.raises(RuntimeError, match="during capture"):
        captured(lambda: sync(values))


def test_a_buffer_freed_after_capture_is_caught():
    total, buffers = torch.zeros(2, device=DEVICE), [torch.ones(4, device=DEVICE)]
    graph = captured(lambda: total.add_(buffers[0][:2]))
    graph.replay()
    buffers[0] = buffers[0].clone()
    with pytest.raises(FreedMemory):
        graph.replay()


def test_weights_that_are_replaced_under_a_kept_graph_are_caught(zoo_folder, monkeypatch):
    rig, sampling = Rig(zoo_folder("llama"), "fp16"), SamplingParams(6, 1.0, frozenset())
    engine = NativeEngine(rig.snapshot, ROOMY._replace(burst=4))
    monkeypatch.setattr(snapshot.Snapshot, "addresses", lambda self: [])
    monkeypatch.setattr(snapshot, "_refresh", lambda held, fresh: setattr(held, "data", fresh))
    generate(engine, MANY[:2], sampling)
    with pytest.raises(FreedMemory):
        generate(engine, MANY[:2], sampling)


def test_memory_runs_out_at_the_given_size_and_comes_back(gpu):
    with with_free_memory(gpu, 6000):
        held = torch.ones(1000, device=DEVICE)
        with pytest.raises(torch.OutOfMemoryError):
            held[:600] + 1
        del held
        assert torch.ones(1500, device=DEVICE).nbytes == 6000
