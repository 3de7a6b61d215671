"""The simulated GPU must catch planted mistakes, and pass their right forms."""

import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.support.fake_cuda import Deadlock, compare_nccl_logs
from tests.support.fake_cuda.device import Device
from tests.support.runs import finish, start


def attend_past_the_grid_limit(x):
    torch.ops.aten._scaled_dot_product_flash_attention(*[x.new_zeros(70000, 1, 2, 8).half()] * 3)


def use_freed_storage(x):
    x.untyped_storage().resize_(0)
    x.sum()


MISTAKES = {
    "a CPU operand": (lambda x: x + torch.ones(8), "same device"),
    "a CPU index": (lambda x: x.index_select(0, torch.tensor([0])), "same device"),
    "a CPU generator": (lambda x: torch.randn(2, device="cuda", generator=torch.Generator()), "generator"),
    "NumPy": (lambda x: x.numpy(), "can't convert cuda"),
    "a dtype that only the CPU has": (lambda x: x.long() @ x.long().T, "not implemented for 'Long'"),
    "an index out of range": (lambda x: x[torch.tensor([9]).cuda()], "out of bounds"),
    "a grid past 65,535": (attend_past_the_grid_limit, "invalid"),
    "freed storage": (use_freed_storage, "storage"),
    "too much memory": (lambda x: x.new_empty(10**9), "out of memory"),
    "a NaN": (lambda x: x * 0 / 0, "not finite"),
}


def make(mistake):
    MISTAKES[mistake][0](torch.randn(4, 8).cuda())


@pytest.mark.parametrize("mistake", MISTAKES)
def test_what_a_gpu_refuses_is_refused(simulator, mistake):
    with pytest.raises(RuntimeError, match=f"Error: .*{MISTAKES[mistake][1]}"):
        simulator(make, mistake, memory_gb=1, check_finite=True)


def read_on_another_stream(is_ordered):
    other = torch.cuda.Stream()
    y = torch.randn(4, 8).cuda() * 2
    if is_ordered:
        other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        y.sum()


def reuse_memory(is_ordered):
    other = torch.cuda.Stream()
    x = torch.randn(4, 8).cuda()
    y = x * 2
    other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        y.sum()
    if is_ordered:
        y.record_stream(other)
    del y
    x * 3


def read_a_copy_on_the_host(is_ordered):
    copy = torch.randn(4, 8).cuda().to("cpu", non_blocking=True)
    if is_ordered:
        torch.cuda.synchronize()
    copy.sum()


def read_a_collectives_result(is_ordered):
    x = torch.randn(4, 8).cuda()
    work = dist.all_reduce(x, async_op=True)
    if is_ordered:
        work.wait()
    x.sum()


@pytest.mark.parametrize(
    "program", [read_on_another_stream, reuse_memory, read_a_copy_on_the_host, read_a_collectives_result]
)
def test_a_race_is_reported_unless_it_is_ordered(simulator, program):
    simulator(program, True, world=2)
    with pytest.raises(RuntimeError, match="streams raced"):
        simulator(program, False, world=2)


def captured(x, work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work(x)
    return graph, result


def replay_twice():
    def work(x):
        x.add_(1)
        doubled = x * factor
        dist.all_reduce(doubled)
        return doubled.clone()

    x = torch.zeros(2, device="cuda")
    dist.all_reduce(x)
    factor = 2
    graph, result = captured(x, work)
    seen = [x.tolist()]
    factor = 100
    for _ in range(2):
        graph.replay()
        seen.append(result.tolist())
    return seen


def test_a_capture_runs_nothing_and_a_replay_reads_only_the_devices_memory(simulator):
    assert simulator(replay_twice, world=2) == [[0, 0], [2, 2], [4, 4]]


def fork_without_joining(x):
    other = torch.cuda.Stream()
    other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        x.sum()


NOT_IN_A_CAPTURE = {
    "a read": (lambda x: x.sum().item(), "capturing"),
    "a pageable copy": (lambda x: x.copy_(torch.ones(2)), "captur"),
    "a stream that is not joined": (fork_without_joining, "unjoined"),
    "earlier work": (lambda x: torch.cuda.current_stream().wait_stream(torch.cuda.default_stream()), "uncaptured"),
    "the default stream": (lambda x: torch.cuda.default_stream().wait_stream(torch.cuda.current_stream()), "legacy"),
}


def capture_a_mistake(mistake):
    captured(torch.zeros(2, device="cuda"), NOT_IN_A_CAPTURE[mistake][0])


@pytest.mark.parametrize("mistake", NOT_IN_A_CAPTURE)
def test_what_a_capture_refuses_is_refused(simulator, mistake):
    with pytest.raises(RuntimeError, match=f"Error: .*{NOT_IN_A_CAPTURE[mistake][1]}"):
        simulator(capture_a_mistake, mistake)


def attention_and_its_gradient(device):
    x = torch.randn(2, 3, 5, 8, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
    output = F.scaled_dot_product_attention(x, x * 2, x.cos())
    output.square().sum().backward()
    return output.detach().cpu(), x.grad.cpu()


def test_values_are_the_cpus(simulator):
    torch.testing.assert_close(simulator(attention_and_its_gradient, "cuda"), attention_and_its_gradient("cpu"))


def printed():
    return str(torch.arange(4.0, device="cuda").view(2, 2).T[0])


def test_a_tensor_can_be_printed(simulator):
    assert simulator(printed, timeout=60) == "tensor([0., 2.], device='cuda:0')"


def count_waits():
    x = torch.ones(2, device="cuda")
    with Device().counting_waits() as waits:
        x.add_(torch.ones(2).pin_memory().to("cuda", non_blocking=True))
        before = waits.total()
        x.sum().item()
    return before, waits.total()


def test_a_read_is_a_wait_and_a_pinned_copy_is_not(simulator):
    before, after = simulator(count_waits)
    assert before == 0
    assert after > 0


def all_reduce_each(sizes):
    for size in sizes:
        dist.all_reduce(torch.ones(size, device="cuda"))


def test_collectives_in_another_order_are_a_deadlock(simulator, tmp_path):
    simulator(all_reduce_each, [1, 2], world=2, rank=0, log=tmp_path)
    simulator(all_reduce_each, [1, 2], world=2, rank=1, log=tmp_path)
    assert compare_nccl_logs(tmp_path) == 2
    simulator(all_reduce_each, [2, 1], world=2, rank=1, log=tmp_path)
    with pytest.raises(Deadlock, match="stuck after 0"):
        compare_nccl_logs(tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("simulator")
def test_the_command_line_runs_a_script_as_one_rank_and_fails_on_a_race(tmp_path):
    script = tmp_path / "racing.py"
    script.write_text(
        "import torch\n"
        "print('rank', torch.distributed.get_rank(), 'on', torch.cuda.current_device())\n"
        "torch.ones(2, device='cuda').to('cpu', non_blocking=True).sum()\n"
    )
    status, output = finish(start(sys.executable, "-m", "tests.support.fake_cuda", "--world", 4, "--rank", 3, script))
    assert status == 1
    assert "rank 3 on 3" in output
    assert "race x1: sum reads on the host" in output
