/* The reports of base/death.h, which `coppice serve` keeps in the user's state folder, so that they
 * outlast a temporary run folder. */
#pragma once

#include <stdio.h>

/* Moves the finished ones there. They stay in the run folder if that can't be done. */
void reports_keep(const char *run_dir);

/* Those that were kept, and those in the run folder that is named, or else in any running server's.
 * `flag` is the value of --run-dir, or NULL. */
void reports_print(const char *flag, FILE *out);
