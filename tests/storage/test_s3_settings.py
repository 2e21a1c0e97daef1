"""Requests for s3:// go where boto3 would send them, and as the same user."""

import json
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import boto3
import pytest

from hvdtrain.errors import InputError
from hvdtrain.storage import retries
from hvdtrain.storage.stores import locate
from tests.support import s3, web

KEYS = f"aws_access_key_id = {s3.USER}\naws_secret_access_key = {s3.PASSWORD}"


@pytest.fixture
def configure(monkeypatch, tmp_path):
    """Writes the profile in use. Nothing else gives a setting, and only loopback is reached without a proxy."""

    def configure(profile, **variables):
        Path("aws").write_text(f"[default]\n{profile}\n")
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    for name in (*s3.ENVIRONMENT.keys() - {"AWS_EC2_METADATA_DISABLED"}, "AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    with web.Site(lambda _: web.Reply(502)) as configure.internet:
        files = {"AWS_CONFIG_FILE": "aws", "AWS_SHARED_CREDENTIALS_FILE": "none", "HOME": str(tmp_path)}
        proxies = {f"{scheme}_proxy": configure.internet.url for scheme in ("http", "https")}
        configure("", **files, **proxies, no_proxy="127.0.0.1")
        monkeypatch.setattr(retries, "FIRST_PATIENCE", 0)
        monkeypatch.setattr(retries, "PATIENCE", 0)
        monkeypatch.setattr(retries, "_reachable", set())
        monkeypatch.setattr(retries, "_down", {})
        yield configure


@pytest.mark.parametrize(
    "setting", ["endpoint_url = {url}", "services = own\n[services own]\ns3 =\n  endpoint_url = {url}"]
)
def test_a_profile_gives_the_credentials_and_the_endpoint(setting, minio, configure):
    configure(f"{KEYS}\n{setting.format(url=minio.url)}")
    store, key = locate(f"s3://{(bucket := minio.bucket())}/x")
    store.put(key, b"mine")
    assert minio.get(bucket, "x") == b"mine" and not configure.internet.requests


@pytest.mark.parametrize(
    ("bucket", "profile", "variables"),
    [
        ("box", "region = eu-west-1", {}),
        ("dotted.box", "region = eu-west-1", {}),
        ("box", "region = cn-north-1", {}),
        ("box", "region = us-gov-west-1\nuse_fips_endpoint = true", {}),
        ("box", "region = us-east-2", {"AWS_USE_DUALSTACK_ENDPOINT": "true"}),
        ("box", "region = us-east-2\ns3 =\n  addressing_style = path", {}),
        ("box", "endpoint_url = https://store.invalid\ns3 =\n  addressing_style = virtual", {}),
        ("box", "", {"AWS_ENDPOINT_URL_S3": "https://s3.invalid", "AWS_ENDPOINT_URL": "https://other.invalid"}),
    ],
)
def test_the_host_is_the_one_that_boto3_asks(bucket, profile, variables, configure):
    """The proxy on loopback is asked for each host, and connects to none."""
    configure(f"{KEYS}\n{profile}", **variables, AWS_MAX_ATTEMPTS="1")
    with pytest.raises(Exception, match="proxy"):
        boto3.Session().client("s3").head_object(Bucket=bucket, Key="x")
    with pytest.raises(InputError, match="cannot be reached"):
        locate(f"s3://{bucket}")[0].stat("x")
    boto3s, *ours = [request.path for request in configure.internet.requests]
    assert set(ours) == {boto3s}


def test_a_private_authority_is_trusted_once_it_is_named(configure):
    with web.Site(an_object, web.private_tls()) as site:
        configure(f"{KEYS}\nendpoint_url = {site.url}")
        with pytest.raises(InputError, match="Name its authority's file in AWS_CA_BUNDLE"):
            locate("s3://box")[0].get("x")
        configure(f"{KEYS}\nendpoint_url = {site.url}", AWS_CA_BUNDLE="ca.pem")
        assert locate("s3://box")[0].get("x") == b"content"


def an_object(request):
    return web.file(request, b"content", Last_Modified="Mon, 01 Jan 2024 00:00:00 GMT")


def signed_with(request):
    """Returns the key and the region in a request's signature."""
    key, _, region, *_ = request.headers["Authorization"].partition("Credential=")[2].split("/")
    return key, region


@pytest.mark.parametrize("status", [301, 400])
def test_each_bucket_is_asked_in_its_own_region(status, configure):
    def answer(request):
        region = request.path.split("/")[1]
        reply = an_object(request) if signed_with(request)[1] == region else web.Reply(status, headers={})
        return reply._replace(headers=reply.headers | {"x-amz-bucket-region": region})

    with web.Site(answer) as site:
        configure(f"{KEYS}\nregion = us-east-1\nendpoint_url = {site.url}")
        stores = [locate(f"s3://{region}")[0] for region in ("eu-west-1", "ap-south-1", "us-east-1")]
        assert [store.get("x") for store in stores] == [b"content"] * 3
        site.requests.clear()
        assert [store.get("x") for store in stores] == [b"content"] * 3 and len(site.requests) == 3


@pytest.mark.parametrize("source", ["file", "process"])
def test_keys_that_are_replaced_in_mid_run_are_taken_up(source, configure):
    def issue(key):
        valid[:] = [key]
        Path("keys.json").write_text(json.dumps({"Version": 1, "AccessKeyId": key, "SecretAccessKey": "dummy"}))
        in_file = f"aws_access_key_id = {key}\naws_secret_access_key = dummy"
        configure(f"endpoint_url = {site.url}\n{in_file if source == 'file' else 'credential_process = cat keys.json'}")

    def answer(request):
        is_valid = signed_with(request)[0] in valid
        return an_object(request) if is_valid else web.Reply(400, b"<Error><Code>ExpiredToken</Code></Error>")

    valid = []
    with web.Site(answer) as site:
        issue("first")
        store, _ = locate("s3://box")
        assert store.get("x") == b"content"
        issue("second")
        assert store.get("x") == b"content"
        valid.clear()
        with pytest.raises(InputError, match=r"is refused \(400 ExpiredToken\)"):
            store.get("x")


@pytest.mark.parametrize(
    ("profile", "cause"),
    [
        ("sso_start_url = https://sso.invalid\nsso_region = us-east-1\nsso_account_id = 1\nsso_role_name = r", "SSO"),
        (f"credential_process = {sys.executable} -c 'exit(1)'", "custom-process"),
        ("role_arn = arn:aws:iam::1:role/r\nsource_profile = none", "source_profile"),
    ],
)
def test_credentials_that_will_not_heal_are_not_retried_for_long(profile, cause, configure, monkeypatch):
    monkeypatch.setattr(retries, "DOUBT_PATIENCE", 0.1)
    monkeypatch.setattr(retries, "PATIENCE", 600)
    retries.mark_reachable("s3://box")
    configure(profile)
    with pytest.raises(InputError, match=f"AWS's settings for s3://box do not work: .*{cause}.* Log in again"):
        locate("s3://box")[0].get("x")


def test_a_public_bucket_needs_no_credentials(configure):
    with web.Site(an_object) as site:
        configure(f"endpoint_url = {site.url}")
        assert locate("s3://box")[0].get("x") == b"content"
    assert "Authorization" not in site.requests[0].headers


def test_a_credential_program_may_fail_once_and_is_not_run_for_each_request(configure, monkeypatch):
    monkeypatch.setattr(retries, "DOUBT_PATIENCE", 2)
    soon = (datetime.now(UTC) + timedelta(minutes=9)).isoformat()
    keys = json.dumps({"Version": 1, "AccessKeyId": "dummy", "SecretAccessKey": "dummy", "Expiration": soon})
    Path("keys.sh").write_text(f"echo >> runs; [ $(wc -l < runs) != 2 ] && echo '{keys}'")
    with web.Site(an_object) as site:
        configure(f"endpoint_url = {site.url}\ncredential_process = sh keys.sh")
        store, _ = locate("s3://box")
        assert [store.get("x") for _ in range(30)] == [b"content"] * 30
    assert 3 <= len(Path("runs").read_text()) <= 4


def test_obstores_own_variables_keep_their_meaning(configure):
    with web.Site(an_object) as site:
        configure(KEYS, AWS_ENDPOINT=site.url, AWS_VIRTUAL_HOSTED_STYLE_REQUEST="true", AWS_SKIP_SIGNATURE="true")
        assert locate("s3://box")[0].get("run/x") == b"content"
    assert [(request.path, request.headers["Authorization"]) for request in site.requests] == [("/run/x", None)]
