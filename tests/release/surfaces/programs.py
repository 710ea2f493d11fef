"""The server and the CLI as a script sees them: flags, variables, output and exit statuses."""

import json
import re
import signal

import embedshard as es
from builds import server_flags
from tools import PATIENCE, run

SERVER, CLI = "embedshard-server", "embedshard"
UNITS = ["KiB", "MiB", "GiB", "TiB"]


def flag_lines(build, program):
    page = " ".join(build.run(program, "--help").stdout.split())
    for name, shown in re.findall(r"--(\w+) \(.*?\); default: (.*?);", page):
        default = shown.strip('"')
        if size := re.fullmatch(r"(\d+)([KMGT]iB)", default):
            default = str(int(size[1]) * 1024 ** (UNITS.index(size[2]) + 1))
        yield f"{program} --{name}: defaults to '{default}'"
        switch = default in ("true", "false")
        for form in [f"--{name}={default}", *([f"--{name}", f"--no{name}"] if switch else [])]:
            if build.run(program, form, "--version").stdout.startswith(f"{program} "):
                yield f"{program} --{name}: can be written {form}"


def shape_lines(subject, value):
    """The type of everything within a JSON value."""
    yield f"{subject}: can be {type(value).__name__}"
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from shape_lines(f"{subject}.{key}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from shape_lines(f"{subject}[]", inner)


def server_lines(build, folder):
    for stop in (signal.SIGINT, signal.SIGTERM):
        flags = "--health_listen=127.0.0.1:0", "--log_format=json"
        with (folder / "log").open("w") as log, build.shard(*flags, log=log) as shard:
            taken = build.run(SERVER, *server_flags(f"--listen={shard.address}"))
            shard.process.send_signal(stop)
            yield f"{SERVER}: exits {shard.process.wait(PATIENCE)} after {stop.name}"
            yield f"{SERVER}: exits {taken.returncode} if its port is in use"
            yield f"{SERVER}: prints {shard.process.stdout.read()!r} after the ready line"
    for place, word in enumerate(re.sub(r":\d+", ":PORT", shard.ready).split()):
        yield f"{SERVER}: word {place} of the ready line is {word}"
    yield from shape_lines(f"{SERVER} log", json.loads((folder / "log").open().readline()))
    for flag in ("--no_such_flag", "--shard_count=x", "--shard_count=0"):
        yield f"{SERVER}: exits {build.run(SERVER, *server_flags(flag)).returncode} given {flag}"


# In this order, on a fleet with the table t. FILE is a path.
COMMANDS = """status; health; tables; save; save a-1; save a-2 --incremental --keep=2; checkpoints;
restore; restore a-1; restore absent; delete a-1; delete absent; export t FILE; export absent FILE;
import t FILE; import t FILE --tensor=weight; import u FILE; import v FILE --optimizer=sgd --lr=0.5;
import w FILE --optimizer=rowwise_adagrad; import x FILE --optimizer=adagrad;
import y FILE --optimizer=adam; bench --tables=1 --rows=9 --dim=2 --batch=2 --bag=2 --steps=1;
status --no_such_flag; status --timeout=x; no_such_command; export t; reset"""


def command_lines(build, folder):
    def status(when, address):
        ended = build.run(CLI, "status", "--json", f"--addresses={address}", "--timeout=2s")
        report = json.loads(ended.stdout or "{}")
        states = [shard.get("state") for shard in report.get("shards", [])]
        yield f"{CLI} status, {when}: exits {ended.returncode}"
        yield f"{CLI} status, {when}: healthy is {report.get('healthy')}, states are {states}"
        yield from shape_lines(f"{CLI} status, {when}, JSON", report)

    saved = f"--checkpoint_dir={folder / 'saved'}"
    with build.shard(saved) as shard:
        with es.connect(shard.address, credentials=es.Credentials()) as fleet:
            fleet.table("t", rows=4, dim=2, optimizer=es.SGD()).update([0], [[1.0, 1.0]])
            yield from status("serving", shard.address)
            for command in (each.strip() for each in COMMANDS.split(";")):
                words = [folder / "file" if word == "FILE" else word for word in command.split()]
                ended = build.run(CLI, *words, f"--addresses={shard.address}")
                yield f"{CLI} {command}: exits {ended.returncode}"
            fleet.refresh()
            fleet.table("t", rows=4, dim=2, optimizer=es.SGD()).update([0], [[1.0, 1.0]])
        shard.process.kill()
        shard.process.wait()
        yield from status("shard down", shard.address)
    with build.shard(saved) as shard:
        yield from status("after a crash", shard.address)


def credential_lines(build, folder):
    """The shard needs every one of these settings, so success shows that each was read."""
    key, certificate, token = folder / "key", folder / "certificate", folder / "token"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=s"
    run(*request.split(), "-addext", "subjectAltName=DNS:s", "-keyout", key, "-out", certificate)
    token.write_text("t" * 32)
    shared = {"tls_cert_file": certificate, "tls_key_file": key, "token_file": token}
    flags = [f"--{name}={path}" for name, path in shared.items()]
    with build.shard(*flags, f"--tls_client_ca_file={certificate}") as shard:
        given = shared | {"tls_ca_file": certificate, "tls_server_name": "s"}
        given["addresses"] = shard.address
        flags = [f"--{name}={value}" for name, value in given.items()]
        variables = {f"EMBEDSHARD_{name.upper()}": str(value) for name, value in given.items()}
        if build.run(CLI, "status", **variables).returncode == 0:
            yield from (f"{CLI}: reads ${name}" for name in variables)
        if build.run(CLI, "status", *flags, **dict.fromkeys(variables, "wrong")).returncode == 0:
            yield from (f"{CLI} --{name}: overrides its variable" for name in given)


def describe(build, folder):
    return {
        *flag_lines(build, SERVER),
        *flag_lines(build, CLI),
        *server_lines(build, folder),
        *command_lines(build, folder),
        *credential_lines(build, folder),
    }
