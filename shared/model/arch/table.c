/* The families that are served. A file here defines each NAME_family: a mixture shares its dense
 * sibling's. */
#include "model/tower_type.h"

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
    X(llama)          \
    X(idefics3)       \
    X(smolvlm)
/* clang-format on */

#define DECLARE(name) extern const Family name##_family;
FAMILIES(DECLARE)

#define ADDRESS(name) &name##_family,
const Family *const families[] = {FAMILIES(ADDRESS) NULL};

extern const TowerType qwen3_5_tower, smolvlm_tower;
const TowerType *const tower_types[] = {&qwen3_5_tower, &smolvlm_tower, NULL};
