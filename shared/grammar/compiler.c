#include "grammar/compiler.h"

#include <string.h>

#include "base/memory.h"
#include "grammar/types.h"

enum { MAX_INDIRECTION = 32, MAX_PENDING = 1024 };

#define MAY_OVERLAP "can't be enforced, as its branches may overlap; use 'anyOf'"

/* Adds the JSON pointer from `from` down to `target`, if that lies below it. */
static bool find_place(json_object *from, const json_object *target, Buffer *place) {
    size_t length = place->length;
    if (from == target)
        return true;
    for (size_t i = 0; i < json_count(from); i++) {
        buffer_printf(place, "/%zu", i);
        if (find_place(json_item(from, i), target, place))
            return true;
        buffer_truncate(place, length);
    }
    if (!json_object_is_type(from, json_type_object))
        return false;
    json_object_object_foreach(from, key, member) {
        buffer_printf(place, "/%s", key);
        if (find_place(member, target, place))
            return true;
        buffer_truncate(place, length);
    }
    return false;
}

bool compiler_refuse(Compiler *compiler, json_object *schema, const char *keyword,
                     const char *reason) {
    const Keyword *origin = logic_origin(schema);
    if (origin)
        return compiler_refuse(compiler, origin->schema, origin->name,
                               strcmp(origin->name, "oneOf") == 0 ? MAY_OVERLAP
                                                                  : "can't be enforced");
    compiler->refused = (Keyword){schema, keyword};
    if (compiler->is_lenient)
        return false;
    AUTO(buffer_free) Buffer place = {0};
    buffer_add_byte(&place, '#');
    find_place(compiler->root, schema, &place);
    enum { SHOWN = 200 };
    if (place.length > SHOWN) {
        size_t end = SHOWN;
        while ((place.data[end] & 0xC0) == 0x80)
            end--;
        buffer_truncate(&place, end);
        buffer_add_text(&place, "...");
    }
    if (keyword)
        return error_set(compiler->error, "'%s' at %s %s", keyword, place.data, reason);
    return error_set(compiler->error, "the schema at %s %s", place.data, reason);
}

bool compiler_too_complex(Compiler *compiler) {
    return error_set(compiler->error, "the schema is too complex to enforce: its 'anyOf', 'oneOf', "
                                      "'allOf', '$ref' or 'pattern' multiply out too far");
}

Shape *compiler_shape(Compiler *compiler, json_object *const *schemas, size_t count) {
    Store *store = &compiler->shapes->store;
    size_t bytes = count * sizeof(json_object *);
    void **memo = store_memo(store, compiler->gemma ? 'g' : 'h', schemas, bytes);
    if (!*memo) {
        Shape *shape = *memo = shape_new(compiler->shapes);
        shape->schemas = store_copy(store, schemas, bytes);
        shape->schema_count = count;
    }
    shapes_list(compiler->shapes, *memo);
    return *memo;
}

/* What a branch has yet to take in: a list on the stack, shared between the ways through it. */
typedef struct Pending {
    enum { ONE_SCHEMA, ALL_FROM, ANY_ONE } kind;
    json_object *json; /* a schema, or an array of them */
    size_t index;
    int indirection; /* the references and combiners that led here */
    const struct Pending *next;
} Pending;

static bool multiply(Branch *branch, const Pending *pending, int depth);

static bool take_schema(Branch *branch, const Pending *pending, int depth) {
    static const char *const combiners[] = {"allOf", "anyOf", "oneOf"};
    Compiler *compiler = branch->compiler;
    json_object *schema = pending->json, *reference = json_member(schema, "$ref");
    const Pending *next = pending->next;
    if (json_object_is_type(schema, json_type_boolean))
        return !json_object_get_boolean(schema) || multiply(branch, next, depth);
    if (!json_object_is_type(schema, json_type_object))
        return compiler_refuse(compiler, schema, NULL, "must be an object or a boolean");
    if (branch->count == MAX_BRANCH_SCHEMAS)
        return compiler_too_complex(compiler);

    Pending parts[2 + COUNT_OF(combiners)];
    int indirection = pending->indirection + 1;
    bool negates = branch->shape->negates_one_of;
    json_object *restated = NULL;
    if (!compiler->is_lenient && !logic_restate(compiler, schema, negates, &restated))
        return false;
    parts[1 + COUNT_OF(combiners)] = (Pending){ALL_FROM, restated, 0, indirection, next};
    next = restated ? &parts[1 + COUNT_OF(combiners)] : next;
    for (size_t i = 0; i < COUNT_OF(combiners); i++) {
        json_object *list = json_member(schema, combiners[i]);
        if (list && !json_count(list))
            return compiler_refuse(compiler, schema, combiners[i], "must be a list of schemas");
        parts[i] = (Pending){i ? ANY_ONE : ALL_FROM, list, 0, indirection, next};
        next = list && !(negates && strcmp(combiners[i], "oneOf") == 0) ? &parts[i] : next;
        if (i && json_count(list) > 1)
            branch->choice = (Keyword){schema, combiners[i]};
    }
    if (json_count(json_member(schema, "oneOf")) > 1)
        branch->shape->one_of = schema;
    if (reference) {
        if (!store_spend(&compiler->shapes->store, 8 + strlen(json_text(schema, "$ref", ""))))
            return compiler_too_complex(compiler);
        json_object *target = reference_target(compiler->root, schema);
        if (!target)
            return compiler_refuse(compiler, schema, "$ref", "must point into the same schema");
        if (indirection > MAX_INDIRECTION)
            return compiler_refuse(compiler, schema, "$ref", "goes round in a circle, or too far");
        parts[COUNT_OF(combiners)] = (Pending){ONE_SCHEMA, target, 0, indirection, next};
        next = &parts[COUNT_OF(combiners)];
    }

    size_t count = branch->count, same = 0;
    while (same < count && branch->schemas[same] != schema)
        same++;
    if (same == count)
        branch->schemas[branch->count++] = schema;
    bool ok = multiply(branch, next, depth);
    branch->count = count;
    return ok;
}

static bool multiply(Branch *branch, const Pending *pending, int depth) {
    Compiler *compiler = branch->compiler;
    if (!store_spend(&compiler->shapes->store, 4) || ++depth > MAX_PENDING)
        return compiler_too_complex(compiler);
    if (!pending)
        return branch_add_to_shape(branch);
    if (pending->kind == ONE_SCHEMA)
        return take_schema(branch, pending, depth);
    size_t count = json_count(pending->json);
    Pending rest = *pending, one = {ONE_SCHEMA, NULL, 0, pending->indirection, pending->next};
    if (pending->kind == ALL_FROM) {
        one.json = json_item(pending->json, rest.index++);
        one.next = rest.index < count ? &rest : pending->next;
        return multiply(branch, &one, depth);
    }
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        one.json = json_item(pending->json, i);
        ok = multiply(branch, &one, depth);
    }
    return ok;
}

bool compiler_expand(Compiler *compiler, Shape *shape) {
    if (shape->expanded)
        return true;
    shape->expanded = true;
    Pending *list = xcalloc(shape->schema_count + 1, sizeof *list);
    for (size_t i = 0; i < shape->schema_count; i++)
        list[i] = (Pending){ONE_SCHEMA, shape->schemas[i],
                            .next = i + 1 < shape->schema_count ? &list[i + 1] : NULL};
    Branch branch = {.compiler = compiler, .shape = shape};
    bool ok = multiply(&branch, shape->schema_count ? list : NULL, 0);
    shape->literals = words_finish(&compiler->shapes->store, &branch.literals);
    free(list);
    ok = ok && (store_spend(&compiler->shapes->store, 0) || compiler_too_complex(compiler));
    if (!ok) {
        shape->expanded = false;
        shape->forms = NULL;
        shape->literals = (Words){0};
    }
    return ok;
}

bool compiler_expand_now(Compiler *compiler, Shape *shape) {
    if (!compiler_expand(compiler, shape))
        return false;
    if (shape->one_of && !compiler->is_lenient &&
        !shape_branches_exclude(&compiler->shapes->store, shape))
        return compiler_refuse(compiler, shape->one_of, "oneOf", MAY_OVERLAP);
    shape->one_of = NULL;
    return true;
}

static bool expand_from(Compiler *compiler, Shape *first) {
    for (Shape *shape = first; shape; shape = shape->next)
        if (!compiler_expand(compiler, shape))
            return false;
    return true;
}

/* Negations multiply the alternatives, so they are only for branches that may overlap. */
static bool separate_branches(Compiler *compiler, Shape *shape) {
    if (!shape->one_of || shape->negates_one_of ||
        shape_branches_exclude(&compiler->shapes->store, shape))
        return true;
    Shape *last = compiler->shapes->last;
    shape->negates_one_of = true;
    shape->expanded = false;
    shape->forms = NULL;
    return (compiler_expand(compiler, shape) && expand_from(compiler, last->next)) ||
           compiler_refuse(compiler, shape->one_of, "oneOf", MAY_OVERLAP);
}

Shape *compiler_run(Compiler *compiler) {
    Shape *root = compiler_shape(compiler, &compiler->root, 1);
    if (root->expanded)
        return root;
    if (!expand_from(compiler, root))
        return NULL;
    for (Shape *shape = root; shape; shape = shape->next)
        if (!separate_branches(compiler, shape))
            return NULL;
    return store_spend(&compiler->shapes->store, 0) || compiler_too_complex(compiler) ? root : NULL;
}
