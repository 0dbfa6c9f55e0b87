"""Runs the C++ conformance suites on this machine."""

from collections import defaultdict

from gatherops import _C


def run() -> int:
    """Print a line for each operator and back end, and return 1 if any case failed."""
    failures: list[str] = []
    total = 0
    for suite, (name, cases) in enumerate(_C.conformance_suites()):
        verdicts = defaultdict(list)
        for index in range(cases):
            for backend, error, failure in _C.run_conformance_case(suite, index):
                verdicts[backend].append((error, failure))
        for backend, results in verdicts.items():
            failed = [failure for _, failure in results if failure]
            worst = max(error for error, _ in results)
            outcome = "FAILED" if failed else f"ok, worst error {worst:.0%} of the tolerance"
            print(f"{name:<22} {backend:<10} {cases - len(failed)}/{cases} {outcome}", flush=True)
            failures += [f"{name}: {failure}" for failure in failed]
            total += cases
    for failure in failures:
        print(failure)
    print(f"{total - len(failures)} passed, {len(failures)} failed")
    return 1 if failures else 0
