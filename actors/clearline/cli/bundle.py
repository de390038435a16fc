"""Commands that pack, sign, check and fetch bundles."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from clearline.cli.common import AsJson, print_json, print_table, progress_bar

if TYPE_CHECKING:
    from clearline.bundles.summary import Summary
    from clearline.site.config import ModelSources, Secret, Signing

app = typer.Typer(no_args_is_help=True)

Bundle = Annotated[str, typer.Argument(help="An archive, a directory, https:// or s3://.")]
Index = Annotated[str, typer.Argument(help="An index's path or https:// address.")]
Output = Annotated[
    Path, typer.Option("--output", "-o", help="The archive; .gz or .tgz compresses it.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace a different file of that name.")]
Keys = Annotated[
    list[Path] | None,
    typer.Option("--key", help="Demand a signature by this public key; may be repeated."),
]
Policy = Annotated[
    Path | None,
    typer.Option(
        "--site", envvar="CLEARLINE_SITE", help="Obey this site file's signing and modelSources."
    ),
]
CredentialsFile = Annotated[
    Path | None, typer.Option("--credentials", help="A JSON file of credentials for downloads.")
]


@app.command()
def pack(
    directory: Annotated[Path, typer.Argument(help="A bundle's directory.")],
    output: Output,
    force: Force = False,
) -> None:
    """Pack a directory reproducibly, and print the digest."""
    from clearline.bundles.pack import pack

    print(pack(directory, output, replace=force))


@app.command()
def keygen(
    name: Annotated[Path, typer.Argument(help="Gives NAME.key and NAME.pub.")],
    as_json: AsJson = False,
) -> None:
    """Make an Ed25519 key pair."""
    from clearline.bundles.signing import generate_key

    stem = str(name).removesuffix(".key")
    private, public = Path(f"{stem}.key"), Path(f"{stem}.pub")
    made = {
        "keyId": private.stem,
        "publicKey": generate_key(private, public),
        "privateFile": private,
        "publicFile": public,
    }
    report(made, as_json, made.items())


@app.command()
def sign(
    bundle: Bundle,
    key: Annotated[Path, typer.Option(help="The private key.")],
    output: Output,
    key_id: Annotated[str | None, typer.Option(help="Default: the key file's stem.")] = None,
    force: Force = False,
) -> None:
    """Verify a bundle, write a signed archive of it, and print that archive's digest."""
    from clearline.bundles import signing
    from clearline.bundles.cache import temporary_cache
    from clearline.bundles.contents import find_manifest
    from clearline.bundles.pack import read_draft, save
    from clearline.bundles.uris import absolute
    from clearline.site.config import ModelEntry

    with temporary_cache() as cache:
        model = cache.stage(ModelEntry("bundle", absolute(bundle)))
        draft = read_draft(find_manifest(model.directory))
        print(save(signing.sign(draft, key, key_id or key.stem), output, replace=force))


@app.command()
def verify(
    bundle: Bundle,
    digest: Annotated[str | None, typer.Option(help="The sha256:... that it must have.")] = None,
    keys: Keys = None,
    site: Policy = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Make every check that staging makes, without running the model."""
    identity = _identity(_summarise(bundle, digest, keys, site, credentials))
    report(identity, as_json, identity.items())


@app.command()
def show(bundle: Bundle, credentials: CredentialsFile = None, as_json: AsJson = False) -> None:
    """Describe a bundle; --json adds its whole manifest."""
    summary = _summarise(bundle, None, None, None, credentials)
    identity = _identity(summary)
    ports = [("input", port) for port in summary.inputs] + [("output", p) for p in summary.outputs]
    rows = [
        *identity.items(),
        *((key, summary.manifest[key]) for key in ("keyId", "family") if key in summary.manifest),
        ("providers", ", ".join(summary.facts.providers_permitted)),
        ("memory", f"{summary.facts.estimated_mib} MiB"),
        ("warmup samples", summary.facts.warmup_samples),
        *((side, f"{port.name} {port.dtype} {list(port.shape)}") for side, port in ports),
        *(("file", f"{name} ({size:,} bytes)") for name, size in summary.files.items()),
    ]
    report(identity | {"files": summary.files, "manifest": summary.manifest}, as_json, rows)


@app.command()
def catalog(
    index: Index, site: Policy = None, credentials: CredentialsFile = None, as_json: AsJson = False
) -> None:
    """List the bundles in an index."""
    from clearline.bundles.catalog import read_catalog

    _, sources = _policy(site, None)
    listings = read_catalog(index, sources, _secret(credentials)).listings
    if as_json:
        print_json(listings)
    else:
        columns = ("id", "version", "license", "description")
        print_table(columns, ([getattr(each, name) for name in columns] for each in listings))


@app.command()
def install(
    index: Index,
    name: Annotated[str, typer.Argument(help="An id in the index, or id@version.")],
    into: Annotated[Path, typer.Option(help="The directory for the archive.")] = Path(),
    keys: Keys = None,
    site: Policy = None,
    credentials: CredentialsFile = None,
    force: Force = False,
) -> None:
    """Fetch and verify a bundle from an index, and print its path. It is not loaded."""
    from clearline.bundles.catalog import read_catalog

    signing, sources = _policy(site, keys)
    found = read_catalog(index, sources, _secret(credentials))
    listing = found.find(name)
    with progress_bar() as bar:
        task = bar.add_task(listing.reference, total=None)

        def progress(done: int, total: int | None) -> None:
            bar.update(task, completed=done, total=total)

        path = found.install(listing, into, signing, progress, replace=force)
    print(path)


def report(answer: object, as_json: bool, rows: Iterable[tuple[str, object]]) -> None:
    if as_json:
        print_json(answer)
    else:
        print_table(("field", "value"), rows)


def _policy(site: Path | None, keys: list[Path] | None) -> "tuple[Signing, ModelSources]":
    from clearline.bundles.signing import ANY_KEY_ID
    from clearline.site.config import Secret, Signing, SiteConfig, TrustedKey
    from clearline.site.loading import load_site

    config = load_site(site) if site else SiteConfig()
    given = tuple(TrustedKey(ANY_KEY_ID, Secret(file=key)) for key in keys or ())
    return Signing(True, given) if given else config.signing, config.model_sources


def _secret(file: Path | None) -> "Secret | None":
    from clearline.site.config import Secret

    return Secret(file=file) if file else None


def _summarise(
    bundle: str,
    digest: str | None,
    keys: list[Path] | None,
    site: Path | None,
    credentials: Path | None,
) -> "Summary":
    from clearline.bundles.summary import summarise
    from clearline.bundles.uris import absolute
    from clearline.site.config import ModelEntry

    pinned = digest and f"sha256:{digest.removeprefix('sha256:').lower()}"
    entry = ModelEntry("bundle", absolute(bundle), None, pinned, _secret(credentials))
    return summarise(entry, *_policy(site, keys))


def _identity(summary: "Summary") -> dict[str, object]:
    facts = summary.facts
    return {
        "id": facts.id,
        "version": facts.version,
        "digest": facts.digest,
        "format": summary.format,
        "signature": summary.signature,
    }
