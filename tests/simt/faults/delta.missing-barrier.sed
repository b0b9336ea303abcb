# Pairs are weighed before their decays are there.
/^    tabulate_decays(tables/{n;d}
