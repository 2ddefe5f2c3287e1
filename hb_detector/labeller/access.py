"""Token authentication and same-origin checks for the labeller's server."""

import secrets

from flask import Response, abort, after_this_request, request


class AccessTokens:
    """The random secrets of one run of the server."""

    def __init__(self) -> None:
        self.token = secrets.token_urlsafe(32)
        # Other users can read a browser's command line, so the token there works only once.
        self.launch_token = secrets.token_urlsafe(32)

    def authenticate_request(self) -> None:
        """Require a token in the query or in the cookie. One in the query sets the cookie."""
        cookie_name = f'hb-detector-{request.host.rpartition(":")[2]}'  # cookies ignore the port
        if _is_equal(request.cookies.get(cookie_name, ''), self.token):
            return
        query_token = request.args.get('token', '')
        if _is_equal(query_token, self.launch_token):
            self.launch_token = secrets.token_urlsafe(32)
        elif not _is_equal(query_token, self.token):
            abort(403, 'The token is missing or outdated. Open the URL that hb-detector printed.')

        @after_this_request
        def set_cookie(response: Response) -> Response:
            response.set_cookie(cookie_name, self.token, httponly=True, samesite='Strict')
            return response


def reject_cross_origin() -> None:
    """Reject a cross-origin request (CSRF), except navigation to the page itself."""
    has_other_origin = request.origin not in (None, f'http://{request.host}')
    is_cross_site = request.headers.get('Sec-Fetch-Site', 'none') not in ('none', 'same-origin')
    if has_other_origin or (is_cross_site and request.path != '/'):
        abort(403, 'Cross-origin requests are forbidden.')


def _is_equal(actual: str, expected: str) -> bool:
    return secrets.compare_digest(actual.encode(), expected.encode())
