# Warps use a stage before the others have loaded their shares of it.
/__syncthreads(); \/\* `current` is whole/d
