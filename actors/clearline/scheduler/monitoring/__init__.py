"""How the site is: statuses, alarms and figures."""
