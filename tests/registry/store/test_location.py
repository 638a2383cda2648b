"""Addresses mean what they mean to SQLite's and PostgreSQL's own clients."""

import os

import pytest
import sqlalchemy as sa

from registry.errors import RegistryError
from registry.store import Registry
from registry.store.connection.location import Location
from tests.registry.store import postgres
from tests.registry.store.support import sql


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("sqlite:///50%2525.db", "50%25.db"),
        ("sqlite:///two%20words+%3F%23.db", "two words+?#.db"),
        ("sqlite:///%C3%A9 100%.db", "é 100%.db"),
        ("50%25.db", "50%25.db"),
        (sa.URL.create("sqlite", database="50%25.db"), "50%25.db"),
    ],
)
def test_only_the_text_of_a_url_is_decoded_and_only_once(address, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Registry(address).close()
    assert os.listdir() == [name]


@pytest.mark.parametrize(
    ("url", "settings"),
    [
        ("postgresql://", ""),
        ("postgres://a:1,b:2/d", "host=a,b port=1,2 dbname=d"),
        ("postgresql://[::1]:5/d", "host=::1 port=5 dbname=d"),
        ("postgresql://%2Frun%2Fpg/d", "host=/run/pg dbname=d"),
        ("postgresql:///d?host=/run/pg&port=6", "host=/run/pg port=6 dbname=d"),
        ("postgresql://u%40x:p%40%2F+@h/a%2Bb%40c", "user=u@x password=p@/+ host=h dbname=a+b@c"),
        ("postgresql://h/d?application_name=a+b%2541", "host=h dbname=d application_name=a+b%41"),
        ("postgresql://h/d?dbname=e&user=u@x", "host=h dbname=e user=u@x"),
        ("postgresql+psycopg://u:p@h:7/d", "user=u password=p host=h port=7 dbname=d"),
    ],
)
def test_a_postgresql_url_is_read_as_libpq_reads_it(url, settings):
    pytest.importorskip("psycopg")
    assert dict(Location.parse(url).url.query) == dict(s.split("=") for s in settings.split())


def test_the_second_of_two_hosts_and_an_escaped_name_are_reached():
    server = postgres.server()
    with Registry(server.new_database()) as plain:
        name = plain.location.rpartition("/")[2]
    sql(server.url("postgres"), f'ALTER DATABASE {name} RENAME TO "a+b c@d"')
    url = server.url("a+b%20c%40d").replace("@", f"@127.0.0.1:{postgres.free_port()},")
    with Registry(url, create=False) as db:
        assert db.check() == [] and postgres.PASSWORD not in db.location


@pytest.mark.parametrize("password", ["hush@hush", "12/hush"])
def test_a_password_is_never_taken_for_part_of_the_address(password):
    pytest.importorskip("psycopg")
    try:
        location = Location.parse(f"postgresql://user:{password}@127.0.0.1/d")
    except RegistryError as error:
        assert "hush" not in str(error) and "%40" in str(error)
    else:
        assert "hush" not in str(location) and location.url.query["password"] == password
