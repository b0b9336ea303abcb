#include "base/version.h"

const char coppice_version[] = COPPICE_VERSION;
