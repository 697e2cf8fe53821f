"""What programs written for E2B assume of `base`."""

from harness.guest import output


def test_python_goes_by_that_name(sandbox):
    assert output(sandbox, "python -c 'print(6 * 7)'") == "42"


def test_sudo_needs_no_password(sandbox):
    assert output(sandbox, "sudo -n id -u") == "0"


def test_usr_local_and_code_are_writable(sandbox, unique):
    output(sandbox, f"touch /code/{unique}")
    assert output(sandbox, f"ln -s /bin/echo /usr/local/bin/{unique} && {unique} installed") == "installed"


def test_the_git_calls_work(sandbox, folder):
    sandbox.git.init(folder, initial_branch="main")
    sandbox.files.write(f"{folder}/note", "hello")
    sandbox.git.add(folder)
    sandbox.git.commit(folder, "Add a note", author_name="Test", author_email="test@example.com")
    status = sandbox.git.status(folder)
    assert (status.current_branch, status.is_clean) == ("main", True)
