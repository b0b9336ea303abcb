# The second half of a superblock takes the first's scales.
s/stage % PER_UNIT \* HALF_GROUPS/stage % 1 * HALF_GROUPS/
