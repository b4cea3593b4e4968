"""Takes the credentials out of URLs, so that they can be shown and stored."""

import re

# One letter is a Windows drive.
URL_START = r"(?:\w+::)*[A-Za-z][\w+.-]+://"
# A password may hold a slash, but digits and then a slash are a port.
_USER = r"(?<=://)(?:[^/@:\s]*:(?!\d+/)[^@\s]*@(?:[^/\s]*@)?|[^/\s]*@)"
_QUERY = r"\?[^\s=]*=.*?(?=[:;,'\")]*(?:\s|$))"
# Here the word before the @ is a container.
_AZURE = r"(?:abfss?|wasbs?|az)://[\w-]+@"


def without_secrets(text: str, url: str = "") -> str:
    """Takes credentials out of the URLs in a text, and those of `url` out of all of it."""
    text = re.sub(rf"{URL_START}\S*", lambda found: bare_url(found[0], is_alone=False), text)
    users = [] if re.match(_AZURE, url) else re.findall(_USER, url)
    words = [word for user in users for word in (user, *re.split("[:@/]", user))]
    words += re.findall(r"=([^&]{8,})", url.partition("?")[2])
    for word in (word for word in words if len(word) > 3):
        text = text.replace(word, "***")
    return text


def has_password(url: str) -> bool:
    return any(":" in user for user in re.findall(_USER, url))


def bare_url(url: str, is_alone: bool = True) -> str:
    url = url if re.match(_AZURE, url) else re.sub(_USER, "", url)
    return re.sub(r"/*(\?.*)?$", "", url, flags=re.S) if is_alone else re.sub(_QUERY, "", url)
