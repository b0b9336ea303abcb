/* The families that are served. A file here defines each NAME_family: a mixture shares its dense
 * sibling's. */
#include "model/family.h"

/* clang-format off */
#define FAMILIES(X)   \
    X(qwen3_5)        \
    X(qwen3_5_moe)    \
    X(qwen3)          \
    X(qwen3_moe)      \
    X(qwen2)          \
    X(granite)        \
    X(granitemoe)     \
    X(gemma4)         \
    X(gemma4_unified) \
    X(gpt_oss)        \
    X(bert)           \
    X(roberta)        \
    X(xlm_roberta)    \
    X(mistral)        \
    X(llama)
/* clang-format on */

#define DECLARE(name) extern const Family name##_family;
FAMILIES(DECLARE)

#define ADDRESS(name) &name##_family,
const Family *const families[] = {FAMILIES(ADDRESS) NULL};
