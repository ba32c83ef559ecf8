import numpy as np

from cuda_kernels.backends.cpu import ALIGNMENT_BYTES, ArrayPool


def test_memory_is_used_again_only_once_every_view_of_it_is_gone():
    pool = ArrayPool()
    array = pool.empty(1000, np.float32)
    address, view = array.ctypes.data, array[10:20]
    assert address % ALIGNMENT_BYTES == 0
    del array
    other = pool.empty(1000, np.float32)
    assert other.ctypes.data != address
    del view
    assert pool.empty(450, np.int64).ctypes.data == address
