# The host looks at device memory.
s/^void launch_norm(.*{$/&\n    REQUIRE(op->input[0] < 1e30f);/
