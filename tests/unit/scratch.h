/* A temporary folder for one test. Check runs each test in a process of its own. */
#pragma once

/* The same folder on every call. It goes, with all in it, when the test ends. */
const char *scratch_folder(void);
