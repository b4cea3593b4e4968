"""Takes the credentials out of URLs, so that they can be shown and stored."""

import re

# A scheme has two letters or more, because one letter is a Windows drive.
URL_START = r"(?:\w+::)*[A-Za-z][\w+.-]+://"
# A password may hold a slash, but digits and then a slash are a port.
_USER = r"(?<=://)(?:[^/@:\s]*:(?!\d+/)[^@\s]*@(?:[^/\s]*@)?|[^/\s]*@)"
_QUERY = r"\?[^\s=]*=.*?(?=[:;,'\")]*(?:\s|$))"
# In these URLs the word before the @ is a container, not a user.
_AZURE = r"(?:abfss?|wasbs?|az)://[\w-]+@"


def redact(text: str, url: str = "") -> str:
    """Takes credentials out of the URLs in a text, and those of `url` out of all of it."""
    text = re.sub(rf"{URL_START}\S*", lambda hit: strip_credentials(hit[0], is_in_text=True), text)
    users = [] if re.match(_AZURE, url) else re.findall(_USER, url)
    words = [word for user in users for word in (user, *re.split("[:@/]", user))]
    words += re.findall(r"=([^&]{8,})", url.partition("?")[2])
    for word in (word for word in words if len(word) > 3):
        text = text.replace(word, "***")
    return text


def has_password(url: str) -> bool:
    return any(":" in user for user in re.findall(_USER, url))


def strip_credentials(url: str, is_in_text: bool = False) -> str:
    """Removes the user and the query from a URL, or only a query with values if it is in text."""
    url = url if re.match(_AZURE, url) else re.sub(_USER, "", url)
    return re.sub(_QUERY, "", url) if is_in_text else re.sub(r"/*(\?.*)?$", "", url, flags=re.S)
