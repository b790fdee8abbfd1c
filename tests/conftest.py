import os

# The tests are the same with and without a GPU, and leave it alone.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TRITON_INTERPRET"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # These two are as in a worker.
os.environ["PJRT_NPROC"] = "16"
