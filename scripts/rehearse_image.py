"""Runs the Dockerfile's own steps without Docker, in a Debian root from debootstrap. It needs root.

    python -m scripts.rehearse_image FOLDER DEVICE=cpu
    python -m scripts.rehearse_image FOLDER -- horovodrun -np 2 python -m hvdtrain

The first builds in FOLDER, and skips the steps that it has done before. The second runs the result's entry point as
the image's user, and as the first process of a namespace. PIP_ variables reach the build; --bind adds a path.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
from pathlib import Path
from string import Template

CHECKOUT = Path(__file__).parents[1]


def call(*words):
    subprocess.run([str(word) for word in words], check=True)


def inside(image, command, binds=()):
    """The words that run a command in an image. Its mounts and processes end with it."""
    root, quote = image["root"], shlex.quote
    script = [f"mount --bind {quote(root)} {quote(root)}", f"mount -t proc proc {quote(root)}/proc"]
    for source, _, target in (
        bind.partition(":") for bind in ("/dev", "/sys", "/etc/resolv.conf", "/etc/hosts", *binds)
    ):
        point = quote(root + (target or source))
        make = f"mkdir -p {point}" if Path(source).is_dir() else f'mkdir -p "$(dirname {point})" && touch {point}'
        script.append(f"{make} && mount --rbind {quote(source)} {point}")
    user = image["user"]
    variables = {"HOME": "/root" if user == "0" else "/home/trainer"} | image["env"]
    enter = ["chroot", f"--userspec={user}:{user}", root, "env", "-i", "-C", image["folder"]]
    script.append("exec " + shlex.join([*enter, *map("=".join, variables.items()), *command]))
    return ["unshare", "--mount", "--pid", "--kill-child", "sh", "-ec", "\n".join(script)]


def instructions():
    text = re.sub(r"(?m)^\s*#.*\n", "", (CHECKOUT / "Dockerfile").read_text()).replace("\\\n", "")
    return [line.split(maxsplit=1) for line in text.splitlines() if line.strip()]


def build(folder, arguments, binds):
    log = folder / "steps.json"
    before, done = json.loads(log.read_text()) if log.exists() else [], []
    pips = {name: value for name, value in os.environ.items() if name.startswith("PIP_")}
    if not (folder / "debian").exists():
        call("debootstrap", "--variant=minbase", "bookworm", folder / "debian")
    path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    stages = {"debian:bookworm-slim": {"root": f"{folder}/debian", "env": {"PATH": path}, "user": "0", "folder": "/"}}
    image, args = {}, {}
    for kind, text in instructions():
        words = text.split()
        if kind == "ARG":
            name, _, default = text.partition("=")
            args[name] = arguments.get(name, default)
        done.append([kind, text, dict(args)])
        is_new = done != before[: len(done)]
        if kind == "FROM":
            parent, name, args = stages[words[0]], words[2] if len(words) > 1 else "final", {}
            image = stages[name] = parent | {"root": str(folder / name), "env": dict(parent["env"])}
            if is_new:
                call("rm", "-rf", "--one-file-system", image["root"])
                call("cp", "-a", parent["root"], image["root"])
        elif kind == "ENV":
            image["env"] |= dict(word.split("=", 1) for word in words)
        elif kind == "USER":
            image["user"] = Template(text).substitute(args)
        elif kind == "WORKDIR":
            image["folder"] = text
            Path(image["root"] + text).mkdir(exist_ok=True)
        elif kind in ("ENTRYPOINT", "CMD"):
            image[kind] = json.loads(text)
        elif kind == "COPY":  # always, since the files may have changed
            origin = stages[words.pop(0).partition("=")[2]]["root"] if words[0].startswith("--from") else f"{CHECKOUT}/"
            *sources, target = words
            flags = ["-a", *(["-T"] * (not target.endswith("/"))), *(["-lf"] * ("--from" in text))]
            call(
                "cp",
                *flags,
                *(origin + name for name in sources),
                image["root"] + os.path.join(image["folder"], target),
            )
        elif kind == "RUN" and is_new:
            print(f"RUN {text}", flush=True)
            given = {name: value for name, value in args.items() if value}
            call(*inside(image | {"env": image["env"] | pips | given}, ["sh", "-c", text], binds))
        elif kind not in ("ARG", "RUN"):
            raise SystemExit(f"This rehearsal does not know {kind}.")
        if is_new:
            log.write_text(json.dumps(done))
    (folder / "image.json").write_text(json.dumps(image))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda name: Path(name).resolve())
    parser.add_argument("--bind", action="append", default=[], metavar="PATH[:TARGET]")
    parser.add_argument("words", nargs="+", help="build arguments, or a command")
    options = parser.parse_intermixed_args()
    if "=" in options.words[0]:
        options.folder.mkdir(exist_ok=True)
        build(options.folder, dict(word.split("=", 1) for word in options.words), options.bind)
    else:
        final = json.loads((options.folder / "image.json").read_text())
        os.execvp("unshare", inside(final, [*final["ENTRYPOINT"], *options.words], options.bind))
