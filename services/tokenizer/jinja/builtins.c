/* Finding built-ins, and the smaller tables: tests and functions. */
#include "builtins.h"

#include <time.h>

#include "access.h"
#include "operators.h"
#include "print.h"

const Builtin *builtin_find(const Builtin *table, Text name) {
    for (; table->name; table++)
        if (text_is(name, table->name))
            return table;
    return NULL;
}

const Builtin *builtin_require(Run *run, const Builtin *table, Text name) {
    const Builtin *builtin = builtin_find(table, name);
    const char *kind = table == builtin_filters ? "filter"
                       : table == builtin_tests ? "test"
                                                : "method";
    if (!builtin)
        run_fail(run, "the %s '%.*s' is not supported", kind, TEXT_SHOWN(name));
    return builtin;
}

const Builtin *builtin_applied(Run *run, const Builtin *builtin, Value name) {
    return builtin_require(run, builtin->applies, to_text(run, name));
}

int builtin_slot(Run *run, const Builtin *builtin, Text name, int position) {
    for (int slot = 0; slot < MAX_PARAMETERS && builtin->parameters[slot]; slot++)
        if (name.length ? text_is(name, builtin->parameters[slot]) : slot == position)
            return slot;
    if (!name.length)
        run_fail(run, "'%s' is not supported with %d arguments", builtin->name, position + 1);
    if (!builtin->takes_any_keyword)
        run_fail(run, "the argument '%.*s' of '%s' is not supported", TEXT_SHOWN(name),
                 builtin->name);
    return -1;
}

Text call_text(const Call *call, Value argument) {
    if (argument.kind != VALUE_STRING)
        run_fail(call->run, "'%s' needs a string, not %s", call->builtin->name,
                 value_type_name(argument));
    return argument.text;
}

int64_t call_integer(const Call *call, Value argument, int64_t if_absent) {
    if (!value_is_whole(argument) && !value_is_absent(argument))
        run_fail(call->run, "'%s' needs an integer, not %s", call->builtin->name,
                 value_type_name(argument));
    return value_is_whole(argument) ? argument.integer : if_absent;
}

/* Tests */

#define KIND(name) (1 << VALUE_##name)
#define INTEGERS (KIND(INTEGER) | KIND(BIG_INTEGER))
#define SEQUENCES (KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(DICT))

static Value is_of_kinds(const Call *call) {
    return value_bool(call->builtin->variant & 1 << call->self.kind);
}

static Value is_truth(const Call *call) {
    return value_bool(call->self.kind == VALUE_BOOL &&
                      call->self.integer == call->builtin->variant);
}

static Value has_remainder(const Call *call) {
    Value divisor = call->builtin->parameters[0] ? call->arguments[0] : value_integer(2);
    Value remainder = operator_apply(call->run, OP_MODULO, call->self, divisor);
    return value_bool(value_to_double(remainder) == call->builtin->variant);
}

static Value compares(const Call *call) {
    return operator_apply(call->run, (Operator)call->builtin->variant, call->self,
                          call->arguments[0]);
}

static Value is_same(const Call *call) {
    return value_bool(call->self.kind == call->arguments[0].kind &&
                      values_equal(call->run, call->self, call->arguments[0]));
}

const Builtin builtin_tests[] = {
    {"defined", is_of_kinds, .variant = ~KIND(UNDEFINED)},
    {"undefined", is_of_kinds, .variant = KIND(UNDEFINED)},
    {"none", is_of_kinds, .variant = KIND(NONE)},
    {"boolean", is_of_kinds, .variant = KIND(BOOL)},
    {"integer", is_of_kinds, .variant = INTEGERS},
    {"float", is_of_kinds, .variant = KIND(FLOAT)},
    {"number", is_of_kinds, .variant = INTEGERS | KIND(FLOAT) | KIND(BOOL)},
    {"string", is_of_kinds, .variant = KIND(STRING)},
    {"mapping", is_of_kinds, .variant = KIND(DICT)},
    {"sequence", is_of_kinds, .variant = SEQUENCES},
    {"iterable", is_of_kinds, .variant = SEQUENCES | KIND(LOOP)},
    {"true", is_truth, .variant = true},
    {"false", is_truth, .variant = false},
    {"even", has_remainder, .variant = 0},
    {"odd", has_remainder, .variant = 1},
    {"divisibleby", has_remainder, {"num"}, .variant = 0},
    {"sameas", is_same, .parameters = {"other"}},
    {"in", compares, {"seq"}, .variant = OP_IN},
    {"equalto", compares, {"other"}, .variant = OP_EQUAL},
    {"eq", compares, {"other"}, .variant = OP_EQUAL},
    {"==", compares, {"other"}, .variant = OP_EQUAL},
    {"ne", compares, {"other"}, .variant = OP_UNEQUAL},
    {"!=", compares, {"other"}, .variant = OP_UNEQUAL},
    {"lt", compares, {"other"}, .variant = OP_LESS},
    {"le", compares, {"other"}, .variant = OP_LESS_EQUAL},
    {"gt", compares, {"other"}, .variant = OP_GREATER},
    {"ge", compares, {"other"}, .variant = OP_GREATER_EQUAL},
    {0},
};

/* Functions */

static Value raise_exception(const Call *call) {
    run_raise(call->run, to_text(call->run, call->arguments[0]));
}

static Value make_dict(const Call *call) {
    return call->keywords;
}

static Value make_namespace(const Call *call) {
    Value *fields = run_take(call->run, 1, sizeof *fields);
    *fields = call->keywords;
    return (Value){.kind = VALUE_NAMESPACE, .fields = fields};
}

static Value make_range(const Call *call) {
    enum { MAX_RANGE = 100000 }; /* as in Jinja's sandbox */
    int64_t first = call_integer(call, call->arguments[0], 0);
    int64_t stop = call_integer(call, call->arguments[1], first);
    int64_t step = call_integer(call, call->arguments[2], 1);
    if (!step)
        run_fail(call->run, "a range's step is zero");
    ListBuilder list = {.run = call->run};
    for (int64_t at = value_is_absent(call->arguments[1]) ? 0 : first;
         step > 0 ? at < stop : at > stop;) {
        if (list.count == MAX_RANGE)
            run_fail(call->run, "a range has more than %d items", MAX_RANGE);
        list_add(&list, value_integer(at));
        if (__builtin_add_overflow(at, step, &at))
            break;
    }
    return list_value(&list);
}

static Value strftime_now(const Call *call) {
    Text format = call_text(call, call->arguments[0]);
    size_t capacity = 64 + 32 * (size_t)format.length;
    char *terminated = run_take(call->run, format.length + 1, 1);
    char *written = run_take(call->run, capacity, 1);
    *(char *)mempcpy(terminated, format.bytes, format.length) = '\0';
    struct tm local;
    localtime_r(&(time_t){time(NULL)}, &local);
    size_t length = MIN(strftime(written, capacity, terminated, &local), MAX_TEXT_BYTES);
    return value_string(text_repaired(call->run->arena, written, length,
                                      text_is_trusted(format) ? ORIGIN_TRUSTED : ORIGIN_CLIENT));
}

const Builtin builtin_functions[] = {
    {"raise_exception", raise_exception, .parameters = {"message"}},
    {"dict", make_dict, .takes_any_keyword = true},
    {"namespace", make_namespace, .takes_any_keyword = true},
    {"range", make_range, .parameters = {"start", "stop", "step"}},
    {"strftime_now", strftime_now, .parameters = {"format"}},
    {0},
};
