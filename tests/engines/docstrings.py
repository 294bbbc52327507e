import doctest

import hf_attn_scores as hfa


def assert_example_runs(owner, **given):
    """Runs the example in `owner`'s docstring, with the globals that its first line names."""
    example = doctest.DocTestParser().get_doctest(owner.__doc__, {"hfa": hfa, **given}, owner.__name__, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed
