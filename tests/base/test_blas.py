"""The thread limit of BLAS during and after training."""

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from upweight.base.blas import limit_blas_threads


def get_min_thread_count():
    return min(each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas")


def test_limit_blas_threads_lasts_until_last_caller_exits():
    with threadpool_limits(2, "blas"):
        if get_min_thread_count() == 1:
            pytest.skip("BLAS has no threads")
        first, second = limit_blas_threads(), limit_blas_threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)  # as two threads may, in the order of entry
        assert get_min_thread_count() == 1
        second.__exit__(None, None, None)
        assert get_min_thread_count() == 2
