"""What only a new process can show: import, cold starts, forks, ranks, and older PyTorch."""

import pytest


def test_import_and_cpu_calls_leave_cuda_and_the_compiler_alone(run_python):
    result = run_python(
        """
        import sys
        from pathlib import Path
        import torch

        def libraries():
            return {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}

        before = libraries()
        import rope_jit
        import rope_jit.compat.wan

        x = torch.ones(1, 1, 2, requires_grad=True)
        rope_jit.apply(x, angles=torch.ones(1, 1)).sum().backward()
        assert rope_jit.statistics() == (0, 2, 0, 0, 0)
        assert not [name for name in libraries() - before if "libcuda" in name or "nvrtc" in name]
        assert not torch.cuda.is_initialized()
        assert "torch._dynamo" not in sys.modules
        """
    )
    assert result.stdout + result.stderr == ""


def test_every_case_works_without_the_exchange_api(run_python, device):
    run_python(
        """
        import os
        import torch

        if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
            del torch.Tensor.__dlpack_c_exchange_api__
        from support.cases import CASES
        from rope_jit import _hooks

        described, describe = [], _hooks.describe
        _hooks.describe = lambda tensor: described.append(1) or describe(tensor)
        device = os.environ["DEVICE"]
        on_gpu = ("wan_causal_triton", "vllm_norm")
        for name in CASES if device == "cpu" else on_gpu:
            case = CASES[name](device)
            inputs = case.inputs(device, requires_grad=True)
            case.check(inputs, case.ours(*inputs))
            meta = CASES[name]("meta")
            meta.ours(*meta.inputs("meta"))
            if device == "cuda":
                inputs, graph = case.inputs(device), torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):
                    outputs = case.ours(*inputs)
                inputs[0].normal_()
                graph.replay()
                case.check(inputs, outputs)
        assert described
        """,
        DEVICE=device,
    )


def test_the_shards_of_four_ranks_equal_one_process(run_python, device):
    result = run_python(
        """
        import os
        import torch
        import torch.distributed as dist
        from support.oracle import angle_table, assert_within_bound, grid_angles, rotate
        from rope_jit.compat.wan import rope_apply_triton

        dist.init_process_group("gloo")
        rank, device = dist.get_rank(), os.environ["DEVICE"]
        torch.manual_seed(0)
        grids, table = [(3, 3, 5), (2, 3, 5)], angle_table(8, 12, device)
        arguments = torch.tensor(grids), (table.cos(), table.sin())
        x = torch.randn(2, 48, 2, 24).to(device, torch.bfloat16)
        shard = rope_apply_triton(x.chunk(4, 1)[rank], *arguments, 4, rank).cpu()
        shards = [torch.empty_like(shard) for _ in range(4)]
        dist.all_gather(shards, shard)
        whole = torch.cat(shards, 1).to(device)
        assert torch.equal(whole, rope_apply_triton(x, *arguments))
        assert_within_bound(whole, rotate(x.double(), grid_angles(table, grids, 48), True))
        print("agreed")
        dist.destroy_process_group()
        """,
        ranks=4,
        DEVICE=device,
    )
    assert result.stdout.count("agreed") == 4


@pytest.mark.gpu
def test_the_first_call_ever_may_be_captured_and_tuning_rotates_nothing(run_python):
    run_python(
        """
        import torch
        import rope_jit
        from support.oracle import angle_table, assert_within_bound, polar, rotate

        angles = angle_table(2048, 64, "cuda")
        table, x = polar(angles), torch.randn(1, 2048, 8, 128, device="cuda")
        expected, graph = rotate(x.double(), angles), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = rope_jit.apply(x, table=table)
        graph.replay()
        assert_within_bound(y, expected)
        counts = rope_jit.statistics()
        assert counts.compiles >= 1 and counts.launches == 1 and counts.tunings == 0, counts

        rope_jit.apply(x, table=table, inplace=True)
        assert rope_jit.statistics().compiles == counts.compiles
        assert torch.equal(x, y)
        """
    )


@pytest.mark.gpu
def test_a_fork_works_before_the_first_launch_and_fails_clearly_after_it(run_python):
    run_python(
        """
        import os
        import signal
        import traceback
        import torch
        import rope_jit

        def passes_in_child(task):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                try:
                    task()
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            return os.waitpid(child, 0)[1] == 0

        def launch(device="cuda"):
            x, angles = torch.ones(1, 1, 2, device=device), torch.ones(1, 1, device=device)
            rope_jit.apply(x, angles=angles, inplace=True)
            assert abs(x[0, 0, 1].item() - 1.381773) < 1e-5  # cos 1 + sin 1
            return x, angles

        def expect_refusal():
            try:
                rope_jit.apply(x, angles=angles, inplace=True)
            except RuntimeError as error:
                assert "fork" in str(error) or "initialization" in str(error), error
            else:
                raise AssertionError("a launch after a fork was accepted")

        launch("cpu")
        assert passes_in_child(launch)
        x, angles = launch()
        assert passes_in_child(expect_refusal)
        """
    )


def test_a_forked_child_does_not_wait_for_its_parents_threads(run_python):
    run_python(
        """
        import os
        import signal

        import torch
        import rope_jit

        torch.set_num_threads(2)
        x, frequencies = torch.randn(1, 1024, 8, 128), torch.rand(64)
        expected = rope_jit.apply(x, frequencies=frequencies).numpy()
        if (child := os.fork()) == 0:
            signal.alarm(30)
            same = (rope_jit.apply(x, frequencies=frequencies).numpy() == expected).all()
            os._exit(int(not same))
        assert os.waitpid(child, 0)[1] == 0
        """
    )


def test_a_new_thread_obeys_set_num_threads(run_python):
    source = """
        import os
        from concurrent.futures import ThreadPoolExecutor
        import torch
        from rope_jit import apply

        def count_started_threads():
            before = set(os.listdir("/proc/self/task"))
            apply(x, angles=angles)
            return len(set(os.listdir("/proc/self/task")) - before)

        x, angles = torch.ones(1, 1024, 32, 128), torch.ones(1024, 64)
        for threads in (1, 3):
            torch.set_num_threads(threads)
            print(ThreadPoolExecutor(1).submit(count_started_threads).result())
        """
    assert run_python(source, OMP_NUM_THREADS="8").stdout.split() == ["0", "2"]
