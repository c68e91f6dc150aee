"""What figures and reports are made of: colours, axes and a self-contained HTML page.

Nothing here knows about a result.
"""
