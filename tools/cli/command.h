/* The subcommands of `coppice`. */
#pragma once

#include "base/arguments.h"
#include "base/options.h"

/* Also the exit status. The last is what a shell reports for Ctrl-C. */
typedef enum { STATUS_OK, STATUS_FAILED, STATUS_USAGE, STATUS_INTERRUPTED = 130 } Status;

#define usage_error(...) (error_format(__VA_ARGS__), STATUS_USAGE) /* as error_set() */

/* `arguments` follow the command's name. Any status but STATUS_OK comes with an error. */
typedef Status CommandBody(int count, char **arguments, Error *error);

CommandBody bench_limits_command, bench_kernels_command, bench_model_command, draft_command,
    quality_command;
CommandBody serve_command, chat_command, replay_command, inspect_command, quantize_command;
CommandBody status_command, scale_command, restart_command, health_command, profile_command;
CommandBody download_command, list_command, remove_command, doctor_command;
