"""The counters come from a thread of their own, which must leave no trace."""

import threading
from unittest import mock

import pytest
import torch
from attention_oracle import check_attention
from programs import python

import tilewright as tw
from tilewright._ops import counters
from tilewright._simulator.machine import Simulator

AFTER_MAIN = """
import threading, torch
from tilewright._ops.counters import counters

def work():
    threading.main_thread().join()
    print(int(counters(torch.device("cpu")).sum()))

threading.Thread(target=work).start()
"""


def test_after_the_main_thread_has_returned():
    assert python("-c", AFTER_MAIN).stdout == "0\n"


def test_a_simulated_launch_that_is_stopped_spoils_no_later_one():
    q, k, v = torch.randn(3, 1, 600, 1, 32, dtype=torch.float16)

    def stop_halfway(*_):
        counters.counters(q.device)[0] = 2
        raise KeyboardInterrupt

    with tw.simulate(sms=1):
        with mock.patch.object(Simulator, "run", stop_halfway), pytest.raises(KeyboardInterrupt):
            tw.attention(q, k, v, causal=True)
        check_attention(q, k, v, causal=True)


def test_no_stream_is_set_but_the_callers(monkeypatch):
    """Setting a stream selects its GPU, and that makes a context there."""
    cuda, device = mock.Mock(), torch.device("cuda", 3)
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: threading.get_ident())
    assert counters._lasting_zeros(device) != threading.get_ident()
    assert cuda.mock_calls == [mock.call.current_stream(device), mock.call.set_stream(cuda.current_stream.return_value)]


def test_a_failure_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(torch, "zeros", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        counters._lasting_zeros(torch.device("cpu"))
