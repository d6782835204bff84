"""Runs every sh, python and toml block of the docs, in order, on small files shaped like MovieLens's."""

import os
import random
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.support.cli_runner import run_cli_server, run_python
from tests.support.fixtures import write_csv
from tests.support.services import has_postgres, require_program

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PLAIN_COMMANDS = r"""((nodekin|python) ([\w ./:=,@-]|\\\n|'[^']*'|"[\w =]*")+\n)+"""  # which need no shell
CODE_BLOCK = r"(?ms)^```(sh|python|toml)\n(.*?)^```"
SERVE_COMMAND = r"(?m)^nodekin serve (.*?)(?: --port (\d+))?( --.*)? &$"
OPTIONAL_PROGRAMS = {  # each pattern matches the blocks that need the program, directly or not
    "PostgreSQL": r"postgresql:|:5005[45]",
    "pgvector": r"--out postgresql:",
    "grpcurl": r"grpcurl ",
    "curl": r"(?m)^curl ",
    "openssl": r"server\.pem",
}


def write_movie_tables(directory):
    rng, movie_ids = random.Random(0), [*range(1, 150), 260, 1196]
    genres = ["Comedy", "Drama", "Action", "War"]
    movies = [
        (movie_id, f"Film number {movie_id} ({1990 + movie_id % 9})", "|".join(rng.sample(genres, 2)))
        for movie_id in movie_ids
    ]
    ratings = [
        (user_id, movie_id, rng.randint(1, 5), rng.randint(10**9, 2 * 10**9))
        for user_id in range(120)
        for movie_id in rng.sample(movie_ids, 15)
    ]
    write_csv(directory / "movies.csv", "movieId,title,genres", movies)
    write_csv(directory / "ratings.csv", "userId,movieId,rating,timestamp", ratings)


def find_missing_programs(postgres):
    is_installed = {name: shutil.which(name) for name in ("grpcurl", "curl", "openssl")}
    is_installed |= {"PostgreSQL": postgres, "pgvector": postgres and postgres.has_pgvector()}
    return [name for name in OPTIONAL_PROGRAMS if not is_installed[name]]


def run_block(page, language, code, namespace, directory):
    """Writes a code block to the file that its first line names, or else executes the block."""
    if file_header := re.match(r"# (\w+\.(toml|py))\n", code):
        (directory / file_header[1]).write_text(code)
    elif language == "python":
        exec(code, namespace)
    elif page.name != "README.md" and re.fullmatch(PLAIN_COMMANDS, code):
        for line in code.replace("\\\n", "").splitlines():
            arguments = shlex.split(re.sub("^nodekin", "python -m nodekin_cli", line))[1:]
            result = run_python(arguments, directory)
            assert result.returncode == 0, result.stderr
    else:
        subprocess.run(["bash", "-ec", code], cwd=directory, check=True)


def start_server(serve_command, directory, stack):
    """Runs a match of SERVE_COMMAND on free ports, and returns its addresses by the documented ports."""
    arguments, port, trailing_arguments = serve_command.groups("")
    line = arguments + trailing_arguments
    http_option = re.search(r"--http-port (\d+)", line)
    if http_option:
        line = line.replace(http_option[0], "--http-port 0")
    address, process = stack.enter_context(run_cli_server(line, directory))
    http_addresses = {http_option[1]: process.stdout.readline().split()[-1]} if http_option else {}
    return {port or "50051": address, **http_addresses}


def test_the_documented_examples_run(tmp_path, monkeypatch, request):
    postgres = request.getfixturevalue("postgres") if has_postgres() else None
    database_url, missing_programs = postgres and postgres.create_database(), find_missing_programs(postgres)
    if "CI" in os.environ:  # elsewhere, the other blocks still run
        require_program(not missing_programs, " and ".join(missing_programs))
    write_movie_tables(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    addresses, block_count = {}, 0  # each documented port maps to the address of a server on a free port
    with ExitStack() as stack:
        for page in PAGES:
            namespace = {}
            for language, block in re.findall(CODE_BLOCK, page.read_text()):
                if any(re.search(OPTIONAL_PROGRAMS[name], block) for name in missing_programs):
                    continue
                code = re.sub(r"127\.0\.0\.1:(5005\d|8080)", lambda match: addresses[match[1]], block)
                code = code.replace("postgresql://nodekin@localhost/nodekin", str(database_url))
                serve_command = re.search(SERVE_COMMAND, code)
                run_block(
                    page, language, code[: serve_command and serve_command.start()], namespace, tmp_path
                )
                if serve_command:
                    addresses.update(start_server(serve_command, tmp_path, stack))
                    monkeypatch.setenv("NODEKIN_ADDRESS", addresses["50051"])
                block_count += 1
    assert block_count > 15


def find_anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_between_pages_has_a_target():
    links = [
        (page.parent / path if path else page, anchor)
        for page in (*PAGES, *ROOT.glob("C*.md"))
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    broken_links = [
        (path, anchor)
        for path, anchor in links
        if not path.exists() or (anchor and anchor not in find_anchors(path))
    ]
    assert links
    assert broken_links == []
