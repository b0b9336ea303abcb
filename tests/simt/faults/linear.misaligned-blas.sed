# cuBLASLt's inputs start off their alignment.
s/^\( *\)gpu_matmul(gpu, &matmul);/\1matmul.inputs = inputs + 1;\n&/
