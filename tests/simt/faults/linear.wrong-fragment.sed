# mma's A goes by columns where it should go by rows.
s/{upper.pairs\[i\], lower.pairs\[i\], upper.pairs\[i + 1\],/{upper.pairs[i], upper.pairs[i + 1], lower.pairs[i],/
