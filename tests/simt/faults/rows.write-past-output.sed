# The norm writes past the end of the caller's rows.
s/threadIdx.x; i < op.width; i += 4 \* THREADS) {/threadIdx.x; i <= op.width; i += 4 * THREADS) {/
