"""rope-jit leaves its process's signals, threads, memory pools and kernels as they are."""

import pytest
import torch

pytestmark = pytest.mark.gpu


def test_signals_during_the_first_compile_reach_their_handlers(run_python):
    run_python(
        """
        import os
        import signal
        import threading
        import torch
        import rope_jit

        x, angles = torch.ones(1, 1, 2, device="cuda"), torch.ones(1, 1, device="cuda")
        numbers, seen, done = {signal.SIGINT, signal.SIGTERM}, set(), threading.Event()
        for number in numbers:
            signal.signal(number, lambda number, frame: seen.add(number))

        def send():
            while not done.wait(0.002):
                for number in numbers:
                    os.kill(os.getpid(), number)

        sender = threading.Thread(target=send, daemon=True)
        sender.start()
        y = rope_jit.apply(x, angles=angles)
        done.set()
        sender.join()
        assert abs(y[0, 0, 1].item() - 1.381773) < 1e-5  # cos 1 + sin 1
        assert rope_jit.statistics().compiles == 3, rope_jit.statistics()
        assert seen == numbers, seen
        """
    )


def test_another_thread_may_synchronise_the_device_during_tuning(run_python):
    run_python(
        """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        import torch
        import rope_jit
        from support.oracle import angle_table, assert_within_bound, rotate_pairs

        angles, x = angle_table(4096, 64, "cuda"), torch.randn(1, 4096, 32, 128, device="cuda")
        cos, sin, done = angles.cos().float(), angles.sin().float(), threading.Event()

        def synchronise():
            while not done.is_set():
                torch.cuda.synchronize()

        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(synchronise)
            try:
                for head_dim in (64, 96, 128):
                    pairs = head_dim // 2
                    y = rope_jit.apply(x[..., :head_dim], cos=cos[:, :pairs], sin=sin[:, :pairs])
            finally:
                done.set()
            other.result()
        assert rope_jit.statistics().tunings == 3, rope_jit.statistics()
        assert_within_bound(y, rotate_pairs(x.double(), cos, sin))
        """,
        ROPE_JIT_LOG="1",
    )


def test_another_thread_may_capture_during_tuning(run_python):
    run_python(
        """
        from concurrent.futures import ThreadPoolExecutor
        import torch
        import rope_jit

        x, angles = torch.ones(1, 2048, 32, 128, device="cuda"), torch.ones(2048, 64, device="cuda")
        count, stream = torch.zeros(1, device="cuda").add_(1), torch.cuda.Stream()

        def rotate():
            with torch.cuda.stream(stream):
                rope_jit.apply(x, angles=angles, inplace=True)

        graph = torch.cuda.CUDAGraph()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(torch.cuda.synchronize).result()
            with torch.cuda.graph(graph):
                count.add_(1)
                pool.submit(rotate).result()
                count.add_(1)
        graph.replay()
        torch.cuda.synchronize()
        assert count.item() == 3
        assert rope_jit.statistics().tunings == 1, rope_jit.statistics()
        assert abs(x[0, -1, -1, -1].item() - 1.381773) < 1e-5  # cos 1 + sin 1
        """,
        ROPE_JIT_LOG="1",
    )


def test_tuning_leaves_nothing_in_pytorch_s_pool(run_python):
    run_python(
        """
        import torch
        import rope_jit

        assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
        x = torch.ones(1, 8192, 16, 128, device="cuda", dtype=torch.bfloat16)
        angles = torch.ones(8192, 64, device="cuda")
        torch.cuda.synchronize()
        before = torch.cuda.memory_reserved()
        rope_jit.apply(x, angles=angles, inplace=True)
        torch.cuda.synchronize()
        assert rope_jit.statistics().tunings == 1
        assert torch.cuda.memory_reserved() == before > 0, (before, torch.cuda.memory_reserved())
        """,
        PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync",
        ROPE_JIT_LOG="1",
    )


def test_a_successor_need_not_wait_unless_the_early_trigger_is_on(run_python):
    pytest.importorskip("triton")
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs sm_90 or later")
    source = """
        import torch
        import triton
        import triton.language as tl
        import rope_jit
        from rope_jit.compat import flashinfer

        @triton.jit
        def copy_backwards_without_waiting(source, target):
            places = (tl.num_programs(0) - 1 - tl.program_id(0)) * 1024 + tl.arange(0, 1024)
            tl.store(target + places, tl.load(source + places))

        def stale_runs(rotate, y):
            seen, stale = torch.empty_like(y), 0
            for _ in range(100):
                y.zero_()
                torch.cuda._sleep(1_000_000)  # Both kernels are queued before either starts.
                rotate()
                copy_backwards_without_waiting[(y.numel() // 1024,)](y, seen, launch_pdl=True)
                stale += not torch.equal(seen, y)
            assert y.any()
            return stale

        counts = [0, 0]
        for tokens in (64, 1024, 16384):
            q = torch.ones(tokens, 32, 128, device="cuda", dtype=torch.bfloat16)
            table, ids = torch.ones(tokens, 128, device="cuda"), torch.arange(tokens, device="cuda")
            y, y8 = torch.empty_like(q), torch.empty_like(q, dtype=torch.uint8)
            counts[0] += stale_runs(lambda: rope_jit.apply(q, table=table, positions=ids, out=y), y)
            inputs = q, q[:, :1], None, None, table, ids
            options = {"q_rope_out": y8.view(torch.float8_e4m3fn), "enable_pdl": False}
            counts[1] += stale_runs(lambda: flashinfer.rope_quantize_fp8(*inputs, **options), y8)
        print(*counts)
        """
    assert run_python(source).stdout.split() == ["0", "0"]
    triggered, without_pdl = run_python(source, ROPE_JIT_EARLY_TRIGGER="on").stdout.split()
    assert without_pdl == "0"
    if triggered == "0":
        pytest.skip("the successor reads nothing stale here with the early trigger, either")
