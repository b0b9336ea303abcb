#include <unistd.h>

#include "base/arguments.h"
#include "base/buffer.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/options.h"
#include "tests/unit/scratch.h"
#include "tests/unit/unit.h"

TEST(a_flag_wins_over_its_variable) {
    setenv("COPPICE_PORT", "1234", 1);
    setenv("COPPICE_KV_DTYPE", "f16", 1);
    setenv("COPPICE_HOST", "", 1);
    char *arguments[] = {"--port", "99", "--memory=1.5GiB", "--draft-tree", "8/2/16"};
    Options options;
    Error error;
    ck_assert(options_parse(&options, COUNT_OF(arguments), arguments, &error));
    ck_assert_int_eq(options.port, 99);
    ck_assert_int_eq(options.kv_type, KV_F16);
    ck_assert_str_eq(options.host, "127.0.0.1");
    ck_assert_uint_eq(options.memory, 3ULL << 29);
    ck_assert_int_eq(options.draft_tree.nodes, 16);
    ck_assert_int_eq(options.reasoning, SWITCH_AUTO);
}

static char *const mistakes[][2] = {
    {"--port=65536", "--port '65536': expected a whole number from 1 to 65535"},
    {"--threads=2x", "--threads '2x'"},
    {"--quant=q", "expected auto|nvfp4|q8|fp8|none"},
    {"--backend=cdua", "expected auto|cuda|cpu; did you mean cuda?"},
    {"--context=257k", "from 2 to 262144"},
    {"--context=0k", "from 2 to 262144"},
    {"--port=8k", "--port '8k'"},
    {"--memory=lots", "expected a size"},
    {"--memory=nan", "expected a size"},
    {"--draft-tree=8/2", "as in 8/2/16"},
    {"--api-key=", "expected KEY"},
    {"--disk-cache=Off", "expected a folder; leave the option out"},
    {"--colour=red", "unknown option '--colour'; --help"},
    {"--apikey=x", "unknown option '--apikey'; did you mean --api-key?"},
    {"--kv_dtype=f16", "did you mean --kv-dtype?"},
    {"--model-path=m", "did you mean --model?"},
    {"-port", "did you mean --port?"},
    {"--api-key= \r", "--api-key: expected KEY"},
    {"\r", "an argument is blank"},
    {"--model", "--model needs a value"},
};

TEST_EACH(a_mistake_is_named, COUNT_OF(mistakes)) {
    Options options;
    Error error;
    ck_assert(!options_parse(&options, 1, (char *[]){mistakes[_i][0]}, &error));
    assert_contains(error.text, mistakes[_i][1]);
}

static char *const bad_variables[][2] = {
    {"COPPICE_APIKEY=secret", "unknown variable 'COPPICE_APIKEY'; did you mean COPPICE_API_KEY?"},
    {"COPPICE_KEY=secret", "did you mean COPPICE_API_KEY?"},
    {"COPPICE_API_KEY =secret", "did you mean COPPICE_API_KEY?"},
    {"coppice_api_key=secret", "did you mean COPPICE_API_KEY?"},
    {"COPPICE_api_key=secret", "did you mean COPPICE_API_KEY?"},
    {"COPPICE-API-KEY=secret", "did you mean COPPICE_API_KEY?"},
    {"COPICE_API_KEY=secret", "did you mean COPPICE_API_KEY?"},
    {"COPPICE_PROT=1", "did you mean COPPICE_PORT?"},
    {"COPPICE_MODEL_NAME=/models/m", "did you mean COPPICE_MODEL?"},
    {"COPPICE_COLOUR=red", "unknown variable 'COPPICE_COLOUR'; `coppice serve --help`"},
    {"\xEF\xBB\xBF"
     "COPPICE_API_KEY=secret",
     "a byte-order mark"},
    {"COPPICE_API_KEY=\r", "COPPICE_API_KEY holds only blanks"},
    {"COPPICE_API_KEY=\"secret\"", "COPPICE_API_KEY: remove its quotes"},
    {"COPPICE_API_KEY=secret\xC2\xA0", "character 7 is not printable"},
    {"COPPICE_API_KEY=secret # mine", "it ends in a comment"},
    {"COPPICE_CORS_ORIGINS='*'", "remove its quotes"},
};

TEST_EACH(a_bad_variable_is_named_and_a_key_is_not, COUNT_OF(bad_variables)) {
    putenv(bad_variables[_i][0]);
    Options options;
    Error error;
    ck_assert(!options_parse(&options, 0, NULL, &error));
    assert_contains(error.text, bad_variables[_i][1]);
    ck_assert_ptr_null(strstr(error.text, "secret"));
}

TEST(other_programs_variables_are_left_alone) {
    static char *const entries[] = {
        "COPPICE_TEST_LLAMA_CPP=/opt",
        "COPPICE_SERVICE_HOST=10.0.0.7",
        "COPPICE_SERVICE_PORT=80",
        "COPPICE_SERVICE_PORT_HTTP=80",
        "COPPICE_PORT=tcp://10.0.0.7:80",
        "COPPICE_PORT_80_TCP=tcp://10.0.0.7:80",
        "COPPICE_PORT_80_TCP_ADDR=10.0.0.7",
        "COPPICE_GATEWAY_PORT=tcp://10.0.0.8:80",
        "COPPICE_GATEWAY_SERVICE_HOST=10.0.0.8",
        "COPPICE_NAME=/agent/coppice",
        "COPPICE_ENV_COPPICE_HOST=0.0.0.0",
        "coppice_folder=/opt",
        "MY_COPPICE_PORT=1",
    };
    for (size_t i = 0; i < COUNT_OF(entries); i++)
        putenv(entries[i]);
    Options options;
    Error error;
    ck_assert_msg(options_parse(&options, 0, NULL, &error), "%s", error.text);
    ck_assert_int_eq(options.port, 8080);
}

static char *command_of(const Options *options) {
    const char **words = options_command(options, (const char *[]){"child", NULL});
    Buffer line = {0};
    for (const char **word = words; *word; word++)
        buffer_printf(&line, "%s ", *word);
    free(words);
    return line.data;
}

TEST(blanks_around_a_value_and_the_case_of_a_choice_change_nothing) {
    setenv("COPPICE_API_KEY", " two words \r", 1);
    setenv("COPPICE_CORS_ORIGINS", "http://a\r", 1);
    setenv("COPPICE_THREADS", "3\r", 1);
    setenv("COPPICE_CONTEXT", "\r", 1);
    setenv("COPPICE_POWER_SENSORS", "Off", 1);
    char *arguments[] = {"--quant", "NVFP4\r", "--memory= 1K ", "--draft-tree\t", "8/2/16\r\n"};
    Options options;
    Error error;
    ck_assert_msg(options_parse(&options, COUNT_OF(arguments), arguments, &error), "%s",
                  error.text);
    ck_assert_str_eq(options.api_key, "two words");
    char *line = command_of(&options);
    ck_assert_str_eq(line, "child --cors-origins http://a --threads 3 --memory 1024 --quant nvfp4 "
                           "--draft-tree 8/2/16 --power-sensors off ");
    free(line);
}

TEST(a_child_gets_the_options_as_they_are_now_whatever_it_inherits) {
    setenv("COPPICE_PREFIX_CACHE", "off", 1);
    char *arguments[] = {"--prefix-cache=on", "--drain-timeout=0", "--api-key=secret"};
    Options options;
    ck_assert(options_parse(&options, COUNT_OF(arguments), arguments, &(Error){0}));
    ck_assert(options_was_given(&options, "prefix-cache") && !options_was_given(&options, "port"));
    options.decode_workers = 4;
    char *line = command_of(&options);
    ck_assert_str_eq(line, "child --prefix-cache on --decode-workers 4 --drain-timeout 0 ");
    free(line);
}

/* Several models */

static bool parse_for_server(Options *options, int count, const char **words, Error *error) {
    Syntax syntax = {"", .options = options, .takes_models = true};
    return command_parse(&syntax, count, (char **)words, error);
}

TEST(values_may_name_their_model_and_reach_a_child) {
    setenv("COPPICE_MODEL", " chat = org/a , org/b:Q4,, e=org/c\r", 1);
    setenv("COPPICE_REQUEST_DEFAULTS",
           "{\"seed\": 1, \"stop\": \"=\"}, Chat={\"n\": 2,\"seed\": 3}", 1);
    const char *words[] = {"--context=org/b:Q4=64", "--context=512", "--quant=q6,e=none"};
    Options given, child;
    Error error;
    ck_assert_msg(parse_for_server(&given, COUNT_OF(words), words, &error), "%s", error.text);
    unsetenv("COPPICE_MODEL");
    unsetenv("COPPICE_REQUEST_DEFAULTS");
    const char **command = options_command(&given, (const char *[]){NULL});
    int count = 0;
    while (command[count])
        count++;
    ck_assert_msg(parse_for_server(&child, count, command, &error), "%s", error.text);

    ck_assert_int_eq(child.model_count, 3);
    Options chat = options_of_model(&child, 0, true), plain = options_of_model(&child, 1, true);
    Options encoder = options_of_model(&child, 2, false);
    ck_assert_str_eq(chat.model, "org/a");
    ck_assert_str_eq(options_model_name(&chat), "chat");
    ck_assert_str_eq(options_model_name(&plain), "org/b:Q4");
    ck_assert_str_eq(chat.request_defaults, "{\"n\": 2,\"seed\": 3}");
    ck_assert_str_eq(plain.request_defaults, "{\"seed\": 1, \"stop\": \"=\"}");
    ck_assert(chat.context == 512 && plain.context == 64 && encoder.context == 0);
    ck_assert(chat.quant == QUANT_Q6 && encoder.quant == QUANT_NONE);
    free(command);
}

TEST(a_path_is_one_model_whatever_its_name_holds) {
    ck_assert(chdir(scratch_folder()) == 0 && mkdir("lr=3,b", 0700) == 0);
    Options options;
    Error error;
    setenv("COPPICE_MODEL", "lr=3,b", 1);
    ck_assert(parse_for_server(&options, 0, NULL, &error) && options.model_count == 1);
    ck_assert_str_eq(options.model, "lr=3,b");
    const char *words[] = {"--model", "/removed/lr=3,b", "--model", "x=lr=3,b"};
    ck_assert(parse_for_server(&options, COUNT_OF(words), words, &error));
    ck_assert_int_eq(options.model_count, 2);
    ck_assert_str_eq(options.model, "/removed/lr=3,b");
    ck_assert_str_eq(options.models[1].source, "lr=3,b");
}

TEST(mistakes_with_several_models_are_named) {
    static const char *const cases[][3] = {
        {"a,A=b", "8", "two models are named A"},
        {"a,b=", "8", "expected MODEL or NAME=MODEL"},
        {"a,b,c,d,e,f,g,h,i", "8", "at most 8 models"},
        {"chat=a,b", "cat=8", "no model is named 'cat'; the server has chat, b"},
        {"chat=a,b", "chat=x", "expected a whole number"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Options options;
        Error error;
        setenv("COPPICE_MODEL", cases[i][0], 1);
        ck_assert(
            !parse_for_server(&options, 2, (const char *[]){"--context", cases[i][1]}, &error));
        assert_contains(error.text, cases[i][2]);
    }
}

/* The configuration file */

static bool parse_file(Options *options, const char *text, Error *error) {
    ck_assert(file_write_in(scratch_folder(), "a.conf", text, strlen(text), error));
    FilePath path = file_path("%s/a.conf", scratch_folder());
    return parse_for_server(options, 3, (const char *[]){"--config", path.text, "--port=1"}, error);
}

TEST(a_file_is_read_as_people_save_it_and_gives_way_to_the_rest) {
    setenv("COPPICE_THREADS", "2", 1);
    setenv("HOME", "/home/me", 1);
    Options options;
    Error error;
    ck_assert_msg(
        parse_file(&options,
                   "\xEF\xBB\xBF# mine\r\n\r\nport = 3\r\n  Threads=3\r\n"
                   "--context: 32K # enough\rCOPPICE_KV_DTYPE = \"F16\"\n"
                   "host =\xC2\xA0::1\xC2\xA0\nmodel = a=~/m\nmodel = org/b\nquant = a=q6\n"
                   "api_key = 'x#y'\nrequest-defaults = {\"stop\": \"\\\" #\"} # why",
                   &error),
        "%s", error.text);
    ck_assert_str_eq(options.api_key, "x#y");
    char *line = command_of(&options);
    ck_assert_str_eq(line, "child --model a=/home/me/m --model org/b --host ::1 --port 1 "
                           "--request-defaults {\"stop\": \"\\\" #\"} --threads 2 --quant a=q6 "
                           "--kv-dtype f16 --context 32768 ");
    free(line);
}

static const char *const bad_files[][2] = {
    {"\r\n\r\napikey = secret", "a.conf:3: unknown option 'apikey'; did you mean api-key?"},
    {"api-key secret", "a.conf:1: expected NAME = VALUE"},
    {"[server]", "a.conf:1: expected NAME = VALUE"},
    {"api-key = #secret", "a.conf:1: the value is missing"},
    {"api-key = \"secret", "a.conf:1: a quote is not closed"},
    {"api-key = secret\xC2\xA0x", "a.conf:1: api-key: its character 7"},
    {"context = 8k\nCONTEXT = 4k", "a.conf:2: context is set on line 1 too"},
    {"\nquant = q9", "a.conf:2: quant 'q9': expected"},
    {"\xFF\xFEp", "a.conf is not UTF-8"},
};

TEST_EACH(a_bad_line_is_named_and_a_key_is_not, COUNT_OF(bad_files)) {
    Options options;
    Error error;
    ck_assert(!parse_file(&options, bad_files[_i][0], &error));
    assert_contains(error.text, bad_files[_i][1]);
    ck_assert_ptr_null(strstr(error.text, "secret"));
}
