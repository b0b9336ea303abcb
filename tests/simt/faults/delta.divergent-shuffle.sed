# Only some lanes come to a shuffle.
s/    if (value < 0) {/    if (value < 0 \&\& threadIdx.x) {/
