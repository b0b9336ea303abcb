/* Unicode's normalisation form C. */
#pragma once

#include "../text.h"
#include "base/buffer.h"

/* The result is `text` itself, or lies in `storage`, which starts empty. */
Text nfc_normalize(Text text, Buffer *storage);
