"""Collects the sanitizers' reports in a folder, since a process's status and log can go unread."""

import os


def reporting_to(folder):
    """Variables that make each instrumented process write there, whoever starts it."""
    path = f"log_path='{folder}/report':log_exe_name=1"
    # Beside ASan, GCC's UBSan writes only its summary to the file, and the rest to stderr.
    ours = {
        "ASAN_OPTIONS": path,
        "TSAN_OPTIONS": path,
        "UBSAN_OPTIONS": f"{path}:print_summary=1:print_stacktrace=1",
    }
    return {name: f"{os.environ.get(name, '')}:{value}" for name, value in ours.items()}


def assert_no_reports(folder):
    """Each report fails one call. A file with only the runtime's warnings is no report."""
    reports = []
    for path in sorted(folder.glob("report.*")):
        text = path.read_text(errors="replace")
        if "Sanitizer" in text:
            reports.append(f"{path.name}:\n{text}")
            path.rename(folder / f"seen.{path.name}")
    assert not reports, "\n".join(reports)
